# Writes OUTPUT, a source file that defines Assets() with the bytes of FILES.
set(entries "")
foreach(path IN LISTS FILES)
  cmake_path(GET path FILENAME name)
  file(SIZE "${path}" size)
  file(READ "${path}" hex HEX)
  string(REGEX REPLACE ".." "\\\\x\\0" bytes "${hex}")
  string(APPEND entries "    {\"${name}\", {\"${bytes}\", ${size}}},\n")
endforeach()

file(WRITE "${OUTPUT}" "#include \"bridge/web/assets.h\"

std::span<const unstick::web::Asset> unstick::web::Assets() {
  static constexpr Asset kAssets[] = {
${entries}  };
  return kAssets;
}
")
