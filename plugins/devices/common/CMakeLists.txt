sol_schemas(sol_gpu_schema gpu.capnp)
target_link_libraries(sol_gpu_schema PUBLIC sol_schemas)

sol_library(sol_gpu_target target.cpp)
target_link_libraries(sol_gpu_target PUBLIC sol_sdk sol_gpu_schema)

sol_library(sol_gpu_schedules attention.cpp depthwise.cpp few_rows.cpp fragments.cpp heuristics.cpp lowering.cpp map.cpp
            packed.cpp product.cpp prune.cpp rows.cpp schedule.cpp search.cpp serial.cpp soft_float.cpp source.cpp
            split.cpp staging.cpp tiles.cpp winograd.cpp without_float64.cpp workgroup.cpp)
target_link_libraries(sol_gpu_schedules PUBLIC sol_gpu_target sol_ir)

# Objects, because each has a plugin's entry point, which nothing refers to.
add_library(sol_gpu_compiler OBJECT compiler.cpp)
target_link_libraries(sol_gpu_compiler PUBLIC sol_gpu_schedules)
add_library(sol_gpu_runtime OBJECT runtime/driver_cache.cpp runtime/runtime.cpp)
target_link_libraries(sol_gpu_runtime PUBLIC sol_gpu_target sol_host Threads::Threads)
foreach(half sol_gpu_compiler sol_gpu_runtime)
  sol_warnings(${half})
  set_target_properties(${half} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(${half} PRIVATE SOL_VERSION="${PROJECT_VERSION}")
endforeach()

# Lists the environment variables that choose a plugin's devices, which a daemon and its workers are then given.
function(sol_plugin_variables name)
  list(JOIN ARGN "\n" lines)
  file(CONFIGURE OUTPUT ${SOL_STAGE}/lib/plugins/sol_runtime_${name}.variables CONTENT "${lines}\n")
  install(FILES ${SOL_STAGE}/lib/plugins/sol_runtime_${name}.variables DESTINATION sol/lib/plugins)
endfunction()
