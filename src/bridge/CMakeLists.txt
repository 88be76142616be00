Python_add_library(opsmith_bridge MODULE
  argument.cpp binding.cpp dlpack.cpp foreign_array.cpp handle_object.cpp loaded_op.cpp module.cpp module_state.cpp
  op_function.cpp python.cpp stream.cpp torch.cpp torch_pool.cpp torch_shim.cpp torch_tensors.cpp)
target_compile_definitions(opsmith_bridge PRIVATE Py_LIMITED_API=0x030A0000 OPSMITH_VERSION="${PROJECT_VERSION}")
target_link_libraries(opsmith_bridge PRIVATE opsmith_build opsmith_explain opsmith_runtime opsmith_static_runtime)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Python ends daemon threads with pthread_exit. That unwinds with the system's libgcc, which a private copy aborts on.
  target_link_libraries(opsmith_bridge PRIVATE gcc_s)
endif()
set_target_properties(opsmith_bridge PROPERTIES OUTPUT_NAME _bridge)
if(NOT WIN32)
  set_target_properties(opsmith_bridge PROPERTIES SUFFIX .abi3.so)
endif()
install(TARGETS opsmith_bridge LIBRARY DESTINATION opsmith)
