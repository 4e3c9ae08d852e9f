# Stand-ins for the vendors' drivers. None is installed.
function(sol_test_driver name)
  add_library(${name} MODULE ${ARGN})
  sol_warnings(${name})
  target_link_options(${name} PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL LINKER:-Bsymbolic)
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-drivers)
endfunction()

sol_test_driver(failing_driver failing_driver.cpp)
target_link_libraries(failing_driver PRIVATE -Wl,--no-as-needed OpenCL ${CMAKE_DL_LIBS})

sol_test_driver(test_veo veo.cpp)

find_library(BOOST_CONTEXT boost_context REQUIRED)
sol_library(sol_fake_gpus emulator.cpp instructions.cpp gemm.cpp fake_gpus.cpp)
target_link_libraries(sol_fake_gpus PUBLIC sol_ir sol_host ${BOOST_CONTEXT})

sol_test_driver(test_cuda cublas.cpp cuda.cpp cudart.cpp libtorch.cpp)
target_include_directories(test_cuda SYSTEM PRIVATE ${SOL_CUDA_INCLUDES})
sol_test_driver(test_hip hip.cpp rocblas.cpp)
target_include_directories(test_hip SYSTEM PRIVATE ${HIP_INCLUDE} ${ROCBLAS_INCLUDE})
target_compile_definitions(test_hip PRIVATE __HIP_PLATFORM_AMD__)
target_link_libraries(test_cuda PRIVATE sol_fake_gpus)
target_link_libraries(test_hip PRIVATE sol_fake_gpus)

if(TARGET sol_runtime_intel)
  sol_test_driver(test_level_zero level_zero.cpp pocl.cpp sycl.cpp)
  target_include_directories(test_level_zero SYSTEM PRIVATE ${LEVEL_ZERO_INCLUDE} ${OPENCL_INCLUDE})
  sol_test_driver(local_dlopen local_dlopen.cpp)
  target_compile_definitions(test_level_zero PRIVATE LOCAL_DLOPEN="$<TARGET_FILE:local_dlopen>")
  target_link_libraries(test_level_zero PRIVATE sol_fake_gpus)
endif()
