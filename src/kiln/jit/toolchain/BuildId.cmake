# cmake -DROOT=... -DLIST=... -DOUTPUT=... -P BuildId.cmake
# Writes the source of BuildId(): a hash of the names and contents of the files in LIST.
file(STRINGS ${LIST} sources)
set(manifest "")
foreach(source IN LISTS sources)
  file(SHA256 ${ROOT}/${source} digest)
  string(APPEND manifest "${source} ${digest}\n")
endforeach()
string(SHA256 id "${manifest}")
string(SUBSTRING ${id} 0 16 id)
file(WRITE ${OUTPUT} "#include <string_view>
namespace kiln {
std::string_view BuildId() { return \"${id}\"; }
}  // namespace kiln
")
