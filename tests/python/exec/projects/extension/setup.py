from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

setup(
    name="dice",
    ext_modules=[CUDAExtension("dice", ["dice.cpp", "kernel.cu"], libraries=["curand"])],
    cmdclass={"build_ext": BuildExtension},
)
