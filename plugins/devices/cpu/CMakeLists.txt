sol_glob(sources attention/*.cpp conv/*.cpp gemm/*.cpp generic/*.cpp gradient/*.cpp)
sol_library(sol_cpu_loops ${sources} kinds.cpp lowering/summation.cpp lowering/sweep.cpp)
target_link_libraries(sol_cpu_loops PUBLIC sol_ir)

sol_plugin(sol_device_cpu compiler.cpp dot_products.cpp emit.cpp)
target_link_libraries(sol_device_cpu PRIVATE sol_cpu_loops sol_runtime sol_llvm)
set_target_properties(sol_device_cpu PROPERTIES INSTALL_RPATH "${SOL_LLVM_RPATH}")

sol_plugin(sol_runtime_cpu runtime/ceilings.cpp runtime/runtime.cpp runtime/team.cpp)
set_source_files_properties(runtime/ceilings.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
target_link_libraries(sol_runtime_cpu PRIVATE sol_runtime sol_support Threads::Threads)
