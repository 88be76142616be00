// Rust's standard library takes its random bytes from this DLL, which Wine 8 lacks. safetensors and tokenizers need it.
#include <windows.h>

// RtlGenRandom, by the name under which advapi32.dll exports it.
extern "C" BOOLEAN WINAPI SystemFunction036(PVOID bytes, ULONG count);

extern "C" __declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE bytes, SIZE_T count) {
  return SystemFunction036(bytes, static_cast<ULONG>(count));
}
