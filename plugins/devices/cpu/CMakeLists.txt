sol_plugin(sol_device_cpu attention.cpp attention_gradient.cpp compiler.cpp contraction.cpp depthwise.cpp
           division.cpp emit.cpp feature_lanes.cpp few_columns.cpp head.cpp heuristics.cpp isa.cpp map.cpp
           object.cpp pairs.cpp panels.cpp patch.cpp product.cpp rows.cpp schedule.cpp search.cpp serial.cpp strips.cpp
           sweep.cpp tile.cpp window_sums.cpp winograd.cpp)
target_link_libraries(sol_device_cpu PRIVATE sol_llvm)
set_target_properties(sol_device_cpu PROPERTIES INSTALL_RPATH ${SOL_LLVM_ROOT}/lib)

sol_plugin(sol_runtime_cpu runtime/batch.cpp runtime/ceilings.cpp runtime/runtime.cpp runtime/team.cpp)
set_source_files_properties(runtime/ceilings.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
target_link_libraries(sol_runtime_cpu PRIVATE sol_sdk Threads::Threads)
