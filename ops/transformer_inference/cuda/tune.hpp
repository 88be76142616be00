#ifndef TUNE
#define TUNE
#include <cstdlib>
#include <string>
inline int tune(const char* name, int usual) { const char* v = std::getenv((std::string("T_") + name).c_str()); return v ? std::atoi(v) : usual; }
#endif
