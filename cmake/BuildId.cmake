# Writes build_id.cpp, given VERSION and SOURCES.
set(hashes "${VERSION}")
foreach(source IN LISTS SOURCES)
  file(SHA256 "${source}" hash)
  string(APPEND hashes "${hash}")
endforeach()
string(SHA256 id "${hashes}")
file(WRITE build_id.cpp "#include \"support/host/installation.h\"
std::string_view sol::version() { return \"${VERSION}\"; }
std::string_view sol::buildId() { return \"${id}\"; }
")
