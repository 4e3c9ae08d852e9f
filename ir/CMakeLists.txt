sol_glob(sources *.cpp)
list(FILTER sources EXCLUDE REGEX list_precision_classes)
sol_library(sol_ir ${sources})
target_link_libraries(sol_ir PUBLIC sol_sdk)

# The defaults of the client's precision settings, since the client links no IR.
set(list ${SOL_STAGE}/lib/precision_classes.txt)
add_executable(list_precision_classes ops/list_precision_classes.cpp)
target_link_libraries(list_precision_classes PRIVATE sol_ir)
file(MAKE_DIRECTORY ${SOL_STAGE}/lib)
add_custom_command(OUTPUT ${list} COMMAND list_precision_classes > ${list} DEPENDS list_precision_classes)
add_custom_target(precision_classes ALL DEPENDS ${list})
install(FILES ${list} DESTINATION sol/lib)
