# Defines nlohmann_json::nlohmann_json: the system's if there is one, else the headers in PyPI's nlohmann-json.
find_package(nlohmann_json 3.9 CONFIG QUIET)
if(nlohmann_json_FOUND)
  return()
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -X utf8 -c "import nlohmann_json; print(nlohmann_json.__path__[0])"
  OUTPUT_VARIABLE json_package
  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET ENCODING UTF-8)
if(NOT json_package)
  message(FATAL_ERROR "nlohmann/json 3.9 or newer is needed, and is neither on the system nor in ${Python_EXECUTABLE}\n"
                      "  fix: apt install nlohmann-json3-dev, or pip install nlohmann-json==3.12.0")
endif()

# That package is not published by the library's author, so its headers are pinned by content.
file(TO_CMAKE_PATH "${json_package}/include" json_include)
file(GLOB_RECURSE json_headers RELATIVE "${json_include}" "${json_include}/*.hpp")
set(json_hashes "")
foreach(header IN LISTS json_headers)
  file(SHA256 "${json_include}/${header}" hash)
  string(APPEND json_hashes "${hash}  ${header}\n")
endforeach()
string(SHA256 json_hash "${json_hashes}")
if(NOT json_hash STREQUAL "3f7f73b0645c02b59d6f3373e13a7e11fb0d1b53451502fbb40970359d48b4cd")
  message(FATAL_ERROR "the headers in ${json_include} are not those of nlohmann-json 3.12.0\n"
                      "  fix: pip install --force-reinstall nlohmann-json==3.12.0")
endif()

add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
target_include_directories(nlohmann_json::nlohmann_json INTERFACE "${json_include}")
