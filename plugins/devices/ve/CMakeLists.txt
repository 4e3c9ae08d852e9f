sol_plugin(sol_device_ve compiler.cpp emit.cpp spilling.cpp vectors.cpp)
target_link_libraries(sol_device_ve PRIVATE sol_cpu_loops sol_llvm)
set_target_properties(sol_device_ve PROPERTIES INSTALL_RPATH "${SOL_LLVM_RPATH}")

sol_plugin(sol_runtime_ve runtime/card.cpp runtime/linking.cpp runtime/runtime.cpp ${PROJECT_SOURCE_DIR}/support/os/process.cpp)
target_link_libraries(sol_runtime_ve PRIVATE sol_portable)
sol_plugin_variables(ve SOL_NCC SOL_VEO_LIBRARY VEORUN_BIN VE_LD_LIBRARY_PATH VE_NODE_NUMBER VE_OMP_NUM_THREADS)
