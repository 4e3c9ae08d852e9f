sol_glob(operators operators/*.cpp)
sol_library(sol_frontend calibration.cpp call.cpp channels_first.cpp folding.cpp fractions.cpp json.cpp sizes.cpp
            translation.cpp ${operators})
target_link_libraries(sol_frontend PUBLIC sol_ir nlohmann_json::nlohmann_json)

# The entry points of a plugin for programs, and of the program that lists its operators.
sol_glob(segment segment/*.cpp)
set(list_operators list_operators.cpp)
foreach(entry segment list_operators)
  add_library(sol_frontend_${entry} OBJECT ${${entry}})
  sol_warnings(sol_frontend_${entry})
  target_link_libraries(sol_frontend_${entry} PUBLIC sol_frontend)
endforeach()
target_compile_definitions(sol_frontend_segment PRIVATE SOL_VERSION="${PROJECT_VERSION}")
set_target_properties(sol_frontend_segment PROPERTIES CXX_VISIBILITY_PRESET hidden)

function(sol_program_plugin name)
  sol_library(sol_${name}_operators ${ARGN})
  target_link_libraries(sol_${name}_operators PUBLIC sol_frontend)
  sol_plugin(sol_framework_${name})
  target_link_libraries(sol_framework_${name} PRIVATE sol_frontend_segment sol_${name}_operators)

  set(list ${SOL_STAGE}/lib/plugins/sol_framework_${name}.json)
  add_executable(list_${name}_operators)
  target_link_libraries(list_${name}_operators PRIVATE sol_frontend_list_operators sol_${name}_operators)
  add_custom_command(OUTPUT ${list} COMMAND list_${name}_operators > ${list} DEPENDS list_${name}_operators)
  add_custom_target(${name}_operator_list ALL DEPENDS ${list})
  install(FILES ${list} DESTINATION sol/lib/plugins)
endfunction()
