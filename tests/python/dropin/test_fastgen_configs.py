"""The first Qwen's config comes with its checkpoints and not with transformers, so no engine is built for it here."""

from types import SimpleNamespace

import pytest

from opsmith.deepspeed.fastgen.configs import length_limit


@pytest.mark.parametrize(("ntk", "logn", "most"), [(True, False, 2048), (False, True, 2048), (False, False, 8192)])
def test_qwen_stops_where_its_scaling_would_start(ntk, logn, most):
    config = SimpleNamespace(model_type="qwen", seq_length=2048, use_dynamic_ntk=ntk, use_logn_attn=logn)
    assert length_limit(config, 8192)[0] == most
