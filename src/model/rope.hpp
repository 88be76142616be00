// RoPE's frequencies.
#pragma once
