# A project of its own, since libFuzzer needs clang. scripts/fuzz builds and runs it.
cmake_minimum_required(VERSION 3.22)
project(cinch_fuzz LANGUAGES CXX)

get_filename_component(root ../.. ABSOLUTE)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

file(GLOB parsers CONFIGURE_DEPENDS ${root}/core/*.cpp ${root}/io/bpe/*.cpp)
list(FILTER parsers EXCLUDE REGEX /core/parameter.cpp)
foreach(name checksum corpus/batcher corpus/json_lines corpus/json_scanner corpus/plain_text corpus/source
             corpus/text_input data_record data_settings document_index files hf_files input_file manifest outage
             record_template safetensors task token_file token_formats tokenizer utf8)
  list(APPEND parsers ${root}/io/${name}.cpp)
endforeach()

add_executable(fuzz fuzz.cpp settings.cpp text.cpp tokens.cpp weights.cpp ${parsers})
target_include_directories(fuzz PRIVATE ${root})
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(fuzz PRIVATE -O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS ${sanitizers})
target_link_options(fuzz PRIVATE ${sanitizers})
target_link_libraries(fuzz PRIVATE fmt pcre2-8 utf8proc xxhash yaml z zstd)
set_source_files_properties(${root}/io/file/files.cpp PROPERTIES
  COMPILE_DEFINITIONS "mmap=fuzz_mmap;munmap=fuzz_munmap;madvise=fuzz_madvise")
