file(GLOB sources CONFIGURE_DEPENDS *.cpp)
if(WIN32)
  # python3.lib leads to whichever Python is running; python3XY.lib would tie the module to one. FindPython cannot ask
  # the interpreter of another system, so a cross build names its folder.
  if(NOT OPSMITH_WINDOWS_PYTHON)
    find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
    execute_process(COMMAND "${Python_EXECUTABLE}" -X utf8 -c "import sys; print(sys.base_prefix.replace(chr(92), '/'))"
      OUTPUT_VARIABLE OPSMITH_WINDOWS_PYTHON OUTPUT_STRIP_TRAILING_WHITESPACE ENCODING UTF-8 COMMAND_ERROR_IS_FATAL ANY)
  endif()
  if(NOT EXISTS "${OPSMITH_WINDOWS_PYTHON}/libs/python3.lib")
    message(FATAL_ERROR "there is no ${OPSMITH_WINDOWS_PYTHON}/libs/python3.lib\n"
                        "  fix: use a full Python for Windows, not the embeddable one; "
                        "in a cross build, set OPSMITH_WINDOWS_PYTHON to its folder")
  endif()
  add_library(opsmith_bridge MODULE ${sources})
  target_include_directories(opsmith_bridge SYSTEM PRIVATE "${OPSMITH_WINDOWS_PYTHON}/include")
  # Python's header names the library once more, without a folder.
  target_link_directories(opsmith_bridge PRIVATE "${OPSMITH_WINDOWS_PYTHON}/libs")
  target_link_libraries(opsmith_bridge PRIVATE "${OPSMITH_WINDOWS_PYTHON}/libs/python3.lib")
  # Before 3.12, Python's header sees a 64-bit system only under MSVC.
  target_compile_definitions(opsmith_bridge PRIVATE $<$<BOOL:${MINGW}>:MS_WIN64=>)
  set_target_properties(opsmith_bridge PROPERTIES PREFIX "" SUFFIX .pyd)
else()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  Python_add_library(opsmith_bridge MODULE ${sources})
  set_target_properties(opsmith_bridge PROPERTIES SUFFIX .abi3.so)
endif()
target_compile_definitions(opsmith_bridge PRIVATE Py_LIMITED_API=0x030A0000 OPSMITH_VERSION="${PROJECT_VERSION}")
target_link_libraries(opsmith_bridge PRIVATE opsmith_build opsmith_engine opsmith_explain opsmith_static_runtime)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Python ends daemon threads with pthread_exit. That unwinds with the system's libgcc, which a private copy aborts on.
  target_link_libraries(opsmith_bridge PRIVATE gcc_s)
endif()
set_target_properties(opsmith_bridge PROPERTIES OUTPUT_NAME _bridge)
put_target_in(opsmith_bridge "${OPSMITH_PACKAGE_DIR}")
install(TARGETS opsmith_bridge LIBRARY DESTINATION opsmith)
