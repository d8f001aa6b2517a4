// The one function of Windows 10 that Rust imports and Wine 8 lacks. For tests only.
#include <windows.h>

BOOLEAN WINAPI SystemFunction036(void *bytes, ULONG count); // RtlGenRandom

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *bytes, SIZE_T count) { return SystemFunction036(bytes, count); }
