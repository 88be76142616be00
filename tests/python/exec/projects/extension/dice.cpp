// A torch extension that calls both torch and cuRAND. It needs no GPU, and few of torch's headers.
#include <Python.h>
#include <c10/core/DeviceType.h>
#include <curand.h>

namespace {

PyObject* describe(PyObject*, PyObject*) {
  int version = 0;
  curandGetVersion(&version);
  return Py_BuildValue("si", c10::DeviceTypeName(c10::DeviceType::CUDA).c_str(), version);
}

PyMethodDef methods[] = {{"describe", describe, METH_NOARGS, nullptr}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "dice", nullptr, 0, methods};

}  // namespace

PyMODINIT_FUNC PyInit_dice() { return PyModule_Create(&definition); }
