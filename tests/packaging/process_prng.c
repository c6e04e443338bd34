// Stands in for bcryptprimitives.dll, which Rust's standard library imports from Windows 10 on and Wine 8 lacks.
#include <windows.h>

BOOLEAN WINAPI SystemFunction036(void* bytes, ULONG size);  // RtlGenRandom

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE* bytes, SIZE_T size) {
    return SystemFunction036(bytes, (ULONG)size);
}
