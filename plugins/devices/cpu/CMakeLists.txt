sol_plugin(sol_device_cpu attention.cpp attention_gradient.cpp compiler.cpp contraction.cpp emit.cpp head.cpp isa.cpp
           link.cpp map.cpp object.cpp product.cpp rows.cpp schedule.cpp serial.cpp sweep.cpp tile.cpp window_sums.cpp)
target_include_directories(sol_device_cpu SYSTEM PRIVATE ${LLVM_INCLUDE})
target_link_libraries(sol_device_cpu PRIVATE sol_ir ${LLD_ELF} ${LLD_COMMON} ${LLVM_LIBRARY} PkgConfig::zlib PkgConfig::zstd)
set_target_properties(sol_device_cpu PROPERTIES INSTALL_RPATH ${SOL_LLVM_ROOT}/lib)

sol_plugin(sol_runtime_cpu runtime/runtime.cpp runtime/team.cpp)
target_link_libraries(sol_runtime_cpu PRIVATE sol_sdk Threads::Threads)
