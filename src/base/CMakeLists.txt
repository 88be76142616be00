file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(opsmith_base STATIC ${sources})
target_link_libraries(opsmith_base PUBLIC nlohmann_json::nlohmann_json)
