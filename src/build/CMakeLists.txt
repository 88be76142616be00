add_library(
  opsmith_build STATIC
  cache.cpp
  content_key.cpp
  entry.cpp
  folders.cpp
  manifest.cpp
  plan.cpp
  provide.cpp
  run.cpp
  sha256.cpp)
target_link_libraries(opsmith_build PUBLIC opsmith_resolve PRIVATE nlohmann_json::nlohmann_json)
