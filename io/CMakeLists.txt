cinch_library(io EXCEPT ^parquet/
  USES cinch_core
  PRIVATE Boost::headers found::pcre2-8 found::simdjson found::utf8proc found::xxhash found::z found::zstd
          HDF5::HDF5 nlohmann_json::nlohmann_json)

if(TARGET found::sentencepiece)
  target_link_libraries(cinch_io PRIVATE found::sentencepiece)
  target_compile_definitions(cinch_io PRIVATE CINCH_SENTENCEPIECE)
else()
  message(NOTICE "Going on without SentencePiece's .model files, which need libsentencepiece-dev.")
endif()

# Only at this level does g++ 12 vectorise the conversion of weights.
set_source_files_properties(checkpoint/safetensors.cpp PROPERTIES COMPILE_OPTIONS -O3)
