cinch_library(io
  SOURCES checkpoint.cpp checksum.cpp claim.cpp dataset.cpp files.cpp hdf5.cpp manifest.cpp metrics.cpp
          data_settings.cpp events.cpp glob.cpp held_out.cpp input_file.cpp mix.cpp samples.cpp token_stream.cpp
          run_directory.cpp safetensors.cpp token_file.cpp token_formats.cpp virtual_file.cpp
          bpe/added.cpp bpe/json_file.cpp bpe/merges.cpp bpe/pattern.cpp bpe/read_json.cpp bpe/scanners.cpp bpe/side_files.cpp
          bpe/tiktoken.cpp bpe/unicode.cpp bpe/word_cache.cpp bpe/write_json.cpp tokenizer.cpp utf8.cpp
          corpus/batcher.cpp corpus/draft.cpp corpus/json_lines.cpp corpus/json_scanner.cpp corpus/pair_writer.cpp
          corpus/plain_text.cpp corpus/prepare.cpp corpus/source.cpp corpus/text_input.cpp corpus/workers.cpp
          data_files.cpp data_order.cpp data_record.cpp
          divergence.cpp outage.cpp record_template.cpp task.cpp verify.cpp
          document_index.cpp hf_files.cpp token_spec.cpp
          blow_ups.cpp pin.cpp replace.cpp retention.cpp
  USES cinch_core
  PRIVATE Boost::headers found::pcre2-8 found::utf8proc found::xxhash found::z found::zstd HDF5::HDF5
          nlohmann_json::nlohmann_json)

# Only at this level does g++ 12 vectorise the conversion of weights.
set_source_files_properties(safetensors.cpp PROPERTIES COMPILE_OPTIONS -O3)
