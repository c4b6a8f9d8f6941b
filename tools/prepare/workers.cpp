#include "tools/prepare/workers.h"

#include <utility>
// Asio of Boost 1.74 needs <utility> first.
#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>

#include "io/file/json_lines.h"
#include "io/file/parquet.h"
#include "tools/prepare/chats.h"
#include "tools/prepare/documents.h"

namespace cinch::tools::data {
namespace {

void tokenize(const io::Tokenizer& tokenizer, TextBatch& batch) {
  if (batch.text.empty()) return;
  const std::string text = std::move(batch.text);
  size_t begin = 0;
  for (TextBatch::Part& part : batch.parts) {
    tokenizer.encode(std::string_view(text).substr(begin, part.end - begin), batch.ids, part.place);
    begin = std::exchange(part.end, batch.ids.size());
  }
}

}  // namespace

struct Workers::Pool : boost::asio::thread_pool {
  using thread_pool::thread_pool;
};

Workers::Workers(const PrepareRequest& request, const io::Tokenizer& tokenizer)
    : request_(request),
      tokenizer_(request.special_as_text ? tokenizer.with_special_as_text() : tokenizer),
      fields_(fields_to_read(request)),
      pool_(std::make_unique<Pool>(request.threads)) {}

Workers::~Workers() = default;

std::future<std::vector<TextBatch>> Workers::start(MakeBatches make) {
  std::packaged_task<std::vector<TextBatch>()> task([this, make = std::move(make)] {
    std::vector<TextBatch> batches;
    make([&](TextBatch batch) { tokenize(tokenizer_, batches.emplace_back(std::move(batch))); });
    return batches;
  });
  std::future<std::vector<TextBatch>> result = task.get_future();
  boost::asio::post(*pool_, [own = std::move(task)]() mutable { own(); });
  return result;
}

int64_t Reader::read(const Chunk& chunk, int64_t line, const io::OnRead& on_read) {
  Batcher documents(workers_.tokenizer_, [&](TextBatch batch) {
    submit([own = std::move(batch)](const Deliver& deliver) mutable { deliver(std::move(own)); });
  });
  int64_t lines = 0;
  ++workers_.readers_;
  try {
    for (const std::string& path : chunk.files) lines += read_file(path, chunk.part, line, on_read, documents);
    documents.flush();
  } catch (...) {
    --workers_.readers_;
    // What came before the fault is kept, and an earlier fault is the one to report.
    finish();
    throw;
  }
  --workers_.readers_;
  return lines;
}

int64_t Reader::read_file(const std::string& path, Range part, int64_t line, const io::OnRead& on_read,
                          Batcher& documents) {
  const PrepareRequest& request = workers_.request_;
  const io::RecordOptions& fields = workers_.fields_;
  const Format format = format_of(request, path);
  const bool is_whole = part == io::kWholeFile;
  documents.set_undivided(format == Format::Text && request.documents == Division::File);
  if (format == Format::Parquet) {
    io::parquet_module().read({path, is_whole ? Range{0, size_of({path})} : part, fields, kBatchBytes / 2, on_read},
                              [&](io::RecordBatch rows) { add(std::move(rows), format, documents); });
    return 0;
  }
  const char* other_way =
      request.invalid == InvalidUtf8::Refuse ? "; --replace-invalid reads stray bytes as U+FFFD" : "";
  io::TextInput input({path, request.invalid, other_way, line}, on_read,
                      is_whole ? part : io::lines_starting_in(path, part));
  if (format == Format::Text) {
    add_plain_text(path, input, request, documents);
    return 0;
  }
  while (std::optional<io::Lines> lines = input.next_lines(kBatchBytes / 2)) {
    const int64_t bytes = std::ssize(lines->text);
    auto parse = [&fields, own = *std::move(lines)](const io::VisitRecord& visit) mutable {
      io::parse_records(std::move(own), fields, visit);
    };
    add({path, "line", bytes, std::move(parse)}, format, documents);
  }
  return input.line() - line;
}

// Workers parse the records. Only a very long one is parsed here, so that all of them share in tokenizing it.
void Reader::add(io::RecordBatch records, Format format, Batcher& documents) {
  if (workers_.request_.chats) {
    return submit([&request = workers_.request_, format, own = std::move(records)](const Deliver& deliver) {
      deliver(tokenized_chats(own, format, request));
    });
  }
  if (records.bytes > int64_t{4 * kBatchBytes}) return add_records(records, format, workers_.request_, documents);
  documents.flush();
  submit([&workers = workers_, format, own = std::move(records)](const Deliver& deliver) {
    Batcher own_documents(workers.tokenizer_, deliver);
    add_records(own, format, workers.request_, own_documents);
    own_documents.flush();
  });
}

// Waits while two tasks per thread are under way, over all readers.
void Reader::submit(Workers::MakeBatches make) {
  tasks_.push_back({workers_.start(std::move(make))});
  deliver_until(2 * ceil_div(workers_.request_.threads, workers_.readers_));
}

void Reader::then(std::function<void()> step) { tasks_.push_back({{}, std::move(step)}); }

void Reader::deliver_until(size_t tasks_left) try {
  for (; tasks_.size() > tasks_left; tasks_.pop_front()) {
    Task& task = tasks_.front();
    if (task.step) {
      task.step();
      continue;
    }
    for (TextBatch& batch : task.batches.get()) deliver_(std::move(batch));
  }
} catch (...) {
  tasks_.clear();
  throw;
}

}  // namespace cinch::tools::data
