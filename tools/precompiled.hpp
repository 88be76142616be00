// What most files include. Precompiled, it makes the build for Wine more than twice as quick.
#include <algorithm>
#include <array>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#ifdef OPSMITH_USES_GOOGLETEST
#include <gtest/gtest.h>
#endif
