// Two DLLs, of which one needs the other.
#ifdef NEEDS_THE_OTHER
extern "C" __declspec(dllimport) int six();
extern "C" __declspec(dllexport) int answer() { return 7 * six(); }
#else
extern "C" __declspec(dllexport) int six() { return 6; }
#endif
