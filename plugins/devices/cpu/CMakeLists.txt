sol_library(sol_cpu_loops attention.cpp attention_gradient.cpp contraction.cpp depthwise.cpp division.cpp
            feature_lanes.cpp few_columns.cpp head.cpp heuristics.cpp map.cpp pairs.cpp panels.cpp patch.cpp product.cpp
            requests.cpp rows.cpp schedule.cpp search.cpp serial.cpp strips.cpp summation.cpp sweep.cpp tile.cpp
            window_sums.cpp winograd.cpp)
target_link_libraries(sol_cpu_loops PUBLIC sol_ir)

sol_plugin(sol_device_cpu compiler.cpp emit.cpp isa.cpp object.cpp)
target_link_libraries(sol_device_cpu PRIVATE sol_cpu_loops sol_kit sol_llvm)
set_target_properties(sol_device_cpu PROPERTIES INSTALL_RPATH "${SOL_LLVM_RPATH}")

sol_plugin(sol_runtime_cpu runtime/ceilings.cpp runtime/runtime.cpp runtime/team.cpp)
set_source_files_properties(runtime/ceilings.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
target_link_libraries(sol_runtime_cpu PRIVATE sol_kit sol_sdk Threads::Threads)
