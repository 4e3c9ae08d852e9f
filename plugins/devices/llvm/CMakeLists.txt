sol_library(sol_llvm emitter.cpp link.cpp machine.cpp)
target_include_directories(sol_llvm SYSTEM PUBLIC ${LLVM_INCLUDE})
target_link_libraries(sol_llvm PUBLIC sol_ir ${LLD_ELF} ${LLD_COMMON} ${LLVM_LIBRARY} PkgConfig::zlib PkgConfig::zstd)
if(SOL_SANITIZER)
  return()
endif()

add_executable(sol-pack packer.cpp)
sol_stage(sol-pack bin ${SOL_LLVM_ROOT}/lib)
target_link_libraries(sol-pack PRIVATE sol_host sol_llvm)

sol_library(sol_llvm_simt emulation.cpp simt.cpp)
target_link_libraries(sol_llvm_simt PUBLIC sol_llvm sol_gpu_schedules)

# The compiler half of a GPU plugin whose last step is LLVM's.
function(sol_llvm_plugin name)
  sol_plugin(sol_device_${name} ${ARGN})
  target_link_libraries(sol_device_${name} PRIVATE sol_gpu_compiler sol_llvm_simt)
  set_target_properties(sol_device_${name} PROPERTIES INSTALL_RPATH ${SOL_LLVM_ROOT}/lib)
endfunction()
