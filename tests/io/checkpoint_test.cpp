#include "io/checkpoint/checkpoint.h"

#include <numeric>
#include <random>

#include "core/error.h"
#include "io/checkpoint/safetensors.h"
#include "io/file/atomic_output.h"
#include "io/run/run_directory.h"
#include "tests/support/files.h"

namespace cinch::test {
namespace {

using Values = std::vector<float>;

TensorShape matrix() { return {"w", {5, 7}}; }

// Each element holds its own index.
Values indices_in(const Box& box) {
  Values values;
  for (int64_t r = box.rows.begin; r < box.rows.end; ++r) {
    for (int64_t c = box.cols.begin; c < box.cols.end; ++c) values.push_back(static_cast<float>(7 * r + c));
  }
  return values;
}

// Three ranks with a box each, and one with none.
fs::path save(io::RunDirectory& run, int64_t step) {
  const fs::path draft = run.begin_checkpoint(step);
  io::Manifest manifest{.position = {.step = step}, .ranks = 4, .settings = "{}", .plan = "{}", .tensors = {matrix()}};
  const std::vector<Box> boxes{{{0, 2}, {0, 7}}, {{2, 5}, {0, 3}}, {{2, 5}, {3, 7}}, {}};
  for (int rank = 0; rank < 4; ++rank) {
    io::ShardWriter shard(draft, rank);
    if (!boxes[rank].empty()) shard.write("weights", matrix(), boxes[rank], indices_in(boxes[rank]));
    for (const io::StoredBox& piece : shard.finish()) manifest.pieces.push_back(piece);
  }
  return run.commit_checkpoint(manifest);
}

Values load(const fs::path& checkpoint, const Box& box, const char* state = "weights") {
  Values values(box.size());
  io::CheckpointReader(checkpoint).read(state, "w", box, values);
  return values;
}

class Checkpoint : public testing::Test {
 protected:
  Checkpoint() { run.start("", ""); }

  Scratch scratch;
  io::RunDirectory run{scratch / "run"};
};

TEST_F(Checkpoint, AnyBoxReadsBack) {
  const fs::path folder = save(run, 3);
  for (const Box& box : {matrix().whole(), Box{{1, 4}, {2, 5}}, Box{{4, 5}, {6, 7}}}) {
    EXPECT_EQ(load(folder, box), indices_in(box));
  }
  EXPECT_TRUE(refuses([&] { load(folder, matrix().whole(), "adam_mean"); }, {"lacks adam_mean of w"}));
}

TEST_F(Checkpoint, ExistsOnlyOnceCommitted) {
  std::optional<io::RunDirectory> job(scratch / "killed");
  job->start("", "");
  const fs::path first = save(*job, 10);
  io::ShardWriter(job->begin_checkpoint(20), 0).finish();
  EXPECT_EQ(io::find_checkpoint(scratch / "killed"), first);
  EXPECT_EQ(job.emplace(scratch / "killed").start("", ""),
            std::vector<std::string>{"removed partial-step-00000020, which an earlier job left unfinished"});
  const fs::path second = save(*job, 20);
  const fs::path third = save(*job, 100000000);
  {
    const io::CheckpointReader reader(first);
    EXPECT_FALSE(job->remove_checkpoint(first));
  }
  EXPECT_TRUE(job->remove_checkpoint(first));
  EXPECT_EQ(io::list_checkpoints(scratch / "killed"), (std::vector{second, third}));
  EXPECT_FALSE(fs::exists(first));
}

TEST_F(Checkpoint, DamageIsNeverReadAsData) {
  const fs::path folder = save(run, 1);
  for (const std::string name : {"manifest.json", "rank-00001.h5"}) {
    const std::string relative = "run/checkpoints/step-00000001/" + name;
    const std::string clean = read_file(folder / name);
    const size_t first_value = clean.find(bytes_of(Values{14, 15, 16}));
    const Range damaged = first_value == std::string::npos ? Range{0, std::ssize(clean)}
                                                           : Range{0, 36}.shifted(static_cast<int64_t>(first_value));
    for (int64_t at = damaged.begin; at < damaged.end; ++at) {
      std::string bytes = clean;
      bytes[at] ^= 1;
      scratch.write(relative, bytes);
      ASSERT_TRUE(refuses([&] { load(folder, matrix().whole()); }, {"step-00000001", name})) << at;
    }
    scratch.write(relative, clean.substr(0, clean.size() / 2));
    EXPECT_TRUE(refuses([&] { load(folder, matrix().whole()); }, {name}));
    fs::remove(folder / name);
    EXPECT_TRUE(refuses([&] { load(folder, matrix().whole()); }, {name, "No such file"}));
    scratch.write(relative, clean);
  }
}

// Enough pieces that HDF5 keeps their names in a heap and a tree, as it does in real shards.
fs::path save_by_values(io::RunDirectory& run) {
  io::Manifest manifest{.position = {.step = 1}, .plan = "{}", .tensors = {matrix()}};
  io::ShardWriter shard(run.begin_checkpoint(1), 0);
  for (int64_t index = 0; index < matrix().whole().size(); ++index) {
    const Box box{{index / 7, index / 7 + 1}, {index % 7, index % 7 + 1}};
    shard.write("weights", matrix(), box, indices_in(box));
  }
  manifest.pieces = shard.finish();
  return run.commit_checkpoint(manifest);
}

testing::AssertionResult is_refused_or_right(const fs::path& folder) {
  try {
    if (load(folder, matrix().whole()) == indices_in(matrix().whole())) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "wrong values";
  } catch (const InputError& error) {
    if (std::string_view(error.what()).find("rank-00000.h5") != std::string::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << error.what();
  }
}

// CINCH_DAMAGE_TRIALS asks for more than the few that CI has time for.
TEST_F(Checkpoint, AnyFlipOrCutIsRefusedOrHarmless) {
  const fs::path folder = save_by_values(run);
  const std::string shard = "run/checkpoints/step-00000001/rank-00000.h5";
  const std::string clean = read_file(scratch / shard);
  const char* asked = std::getenv("CINCH_DAMAGE_TRIALS");
  const int trials = asked != nullptr ? std::stoi(asked) : 1500;
  std::mt19937 random(1);
  for (int trial = 0; trial < trials; ++trial) {
    std::string bytes = clean;
    // The superblock and the first headers, which all else hangs on, get the first trials.
    const size_t at = trial < 500 ? trial : random() % clean.size();
    if (trial >= 500 && trial % 10 == 0) {
      bytes.resize(at);
    } else {
      bytes[at] = static_cast<char>(bytes[at] ^ (trial % 2 == 0 ? 1 + random() % 255 : 1U << random() % 8));
    }
    fs::remove(scratch / shard);  // Some file systems wait for the disk when a file is overwritten.
    scratch.write(shard, bytes);
    ASSERT_TRUE(is_refused_or_right(folder)) << "trial " << trial << ", byte " << at;
  }
  scratch.write(shard, clean);
  EXPECT_EQ(load(folder, matrix().whole()), indices_in(matrix().whole()));
}

TEST_F(Checkpoint, ABoxNeedsOnlyItsOwnPieces) {
  const fs::path folder = save(run, 1);
  for (const char* name : {"rank-00000.h5", "rank-00002.h5", "rank-00003.h5"}) {
    ASSERT_TRUE(fs::remove(folder / name));
  }
  EXPECT_EQ(load(folder, {{3, 5}, {0, 3}}), indices_in({{3, 5}, {0, 3}}));
  EXPECT_TRUE(refuses([&] { load(folder, {{3, 5}, {0, 4}}); }, {"rank-00002.h5"}));
}

TEST_F(Checkpoint, APieceThatBoxesShareIsReadOnce) {
  const fs::path folder = save(run, 1);
  io::CheckpointReader reader(folder);
  for (int64_t row = 2; row < 5; ++row) {
    const Box box{{row, row + 1}, {0, 7}};
    Values values(box.size());
    reader.read("weights", "w", box, values);
    EXPECT_EQ(values, indices_in(box));
    for (const char* name : {"rank-00001.h5", "rank-00002.h5"}) fs::resize_file(folder / name, 0);
  }
}

// A range of a matrix's values, row by row: the rest of a row, whole rows, and the start of a row.
std::vector<Box> boxes_of_flat(Range values, int64_t cols) {
  std::vector<Box> boxes;
  for (int64_t at = values.begin; at < values.end; at += boxes.back().size()) {
    const int64_t rows = at % cols == 0 ? (values.end - at) / cols : 0;
    boxes.push_back({Range{0, std::max<int64_t>(rows, 1)}.shifted(at / cols),
                     {at % cols, std::min(cols, at % cols + values.end - at)}});
  }
  return boxes;
}

TEST_F(Checkpoint, FlatShardsReadBackAsAnyBox) {
  for (const int ranks : {2, 3, 8, 35}) {
    const fs::path draft = run.begin_checkpoint(ranks);
    io::Manifest manifest{.position = {.step = ranks}, .plan = "{}", .tensors = {matrix()}};
    for (int rank = ranks - 1; rank >= 0; --rank) {
      io::ShardWriter writer(draft, rank);
      for (const Box& box : boxes_of_flat(shard(35, ranks, rank), 7)) {
        writer.write("weights", matrix(), box, indices_in(box));
      }
      for (const io::StoredBox& piece : writer.finish()) manifest.pieces.push_back(piece);
    }
    io::write_virtual_file(draft, manifest);
    const fs::path folder = run.commit_checkpoint(manifest);
    Values shown(35);
    io::Hdf5File(folder / io::kVirtualFileName, io::Hdf5File::Mode::Read).read("/weights/w", shown);
    EXPECT_EQ(shown, indices_in(matrix().whole()));
    io::CheckpointReader reader(folder);
    for (int first = 0; first < 35; ++first) {
      for (int last = first; last < 35; ++last) {
        const Box box{{first / 7, last / 7 + 1}, {first % 7, last % 7 + 1}};
        if (box.empty()) continue;
        Values values(box.size());
        reader.read("weights", "w", box, values);
        ASSERT_EQ(values, indices_in(box)) << ranks << " ranks, from " << first << " to " << last;
      }
    }
  }
}

TEST_F(Checkpoint, ATensorOfManyPiecesReadsBackInOtherShards) {
  const TensorShape tall{"w", {30000, 7}};
  io::Manifest manifest{.position = {.step = 1}, .plan = "{}", .tensors = {tall}};
  io::ShardWriter writer(run.begin_checkpoint(1), 0);
  for (int rank = 0; rank < 8191; ++rank) {
    for (const Box& box : boxes_of_flat(shard(tall.whole().size(), 8191, rank), 7)) {
      writer.write("weights", tall, box, indices_in(box));
    }
  }
  manifest.pieces = writer.finish();
  ASSERT_GT(manifest.pieces.size(), 20000);
  io::CheckpointReader reader(run.commit_checkpoint(manifest));
  EXPECT_EQ(io::to_json(reader.manifest()), io::to_json(manifest));
  std::vector<Box> boxes{{{0, 30000}, {0, 3}}, {{0, 30000}, {3, 7}}};
  for (int rank = 0; rank < 5003; ++rank) {
    for (const Box& box : boxes_of_flat(shard(tall.whole().size(), 5003, rank), 7)) boxes.push_back(box);
  }
  for (const Box& box : boxes) {
    Values values(box.size());
    reader.read("weights", "w", box, values);
    ASSERT_EQ(values, indices_in(box));
  }
}

TEST_F(Checkpoint, ASealedManifestIsStillChecked) {
  const fs::path folder = save(run, 1);
  const io::Manifest clean = io::read_manifest(folder);
  const auto refuses_edit = [&](const std::function<void(io::Manifest&)>& edit, const std::string& cause) {
    io::Manifest manifest = clean;
    edit(manifest);
    io::write_atomically(folder / io::kManifestName, io::to_json(manifest));
    return refuses([&] { load(folder, matrix().whole()); }, {cause});
  };
  EXPECT_TRUE(refuses_edit([](io::Manifest& m) { m.tensors[0].dims.clear(); }, "has the shape"));
  EXPECT_TRUE(refuses_edit([](io::Manifest& m) { m.pieces[0].box.rows.end = 6; }, "no part of a tensor"));
  EXPECT_TRUE(refuses_edit([](io::Manifest& m) { m.pieces[0].file = "../rank-00000.h5"; }, "outside its folder"));
  EXPECT_TRUE(refuses_edit([](io::Manifest& m) { m.pieces.push_back(m.pieces[0]); }, "repeats weights of w"));
  // An overlap as large as the gap beside it.
  EXPECT_TRUE(refuses_edit([](io::Manifest& m) { m.pieces[2].box.cols = {2, 6}; }, "repeats weights of w"));
  EXPECT_TRUE(refuses_edit([](io::Manifest& m) { m.tensors[0].dims[0] = m.pieces[1].box.rows.end = int64_t{1} << 40; },
                           "too short"));
}

TEST_F(Checkpoint, TheWayOutOfDamageIsTheOneBefore) {
  const fs::path first = save(run, 1);
  const fs::path second = save(run, 2);
  save(run, 3);
  EXPECT_TRUE(io::way_out_of_damage(second / "").ends_with(first.string()));
  EXPECT_TRUE(io::way_out_of_damage(first).ends_with("no checkpoint before it"));
}

TEST_F(Checkpoint, OneJobAtATime) {
  EXPECT_TRUE(refuses([&] { io::RunDirectory second(scratch / "run"); }, {"another job"}));
}

TEST_F(Checkpoint, AJobThatWasOvertakenWhileStartingWritesNothing) {
  io::RunDirectory slow(scratch / "new");
  io::RunDirectory(scratch / "new").start("fast", "");
  EXPECT_TRUE(refuses([&] { slow.start("slow", ""); }, {"another job wrote"}));
  EXPECT_TRUE(read_file(scratch / "new/config.yaml").ends_with("fast"));
}

TEST_F(Checkpoint, AFolderWithinARunIsNoOutput) {
  const fs::path checkpoint = save(run, 1);
  EXPECT_TRUE(refuses([&] { io::RunDirectory inner(checkpoint); }, {"two folders up"}));
  EXPECT_TRUE(refuses([&] { io::RunDirectory inner(checkpoint.parent_path()); }, {"one folder up"}));
}

std::string safetensors(const std::string& header, const std::string& data) {
  return bytes_of<int64_t>({std::ssize(header)}) + header + data;
}

Values read_safetensors(const fs::path& path, const TensorShape& tensor, const Box& box) {
  const io::SafetensorsReader file(path);
  file.expect({tensor});
  Values values(box.size());
  file.read(tensor, box, values);
  return values;
}

TEST(Safetensors, RoundTripsAndWidensHalves) {
  const Scratch scratch;
  io::write_safetensors(scratch / "w.safetensors", {matrix()},
                        [](const TensorShape&, const Box& box, std::span<float> out) {
                          const Values values = indices_in(box);
                          std::copy(values.begin(), values.end(), out.begin());
                        });
  const Box part{{1, 3}, {2, 6}};
  EXPECT_EQ(read_safetensors(scratch / "w.safetensors", matrix(), part), indices_in(part));

  const auto halves = [&](const std::string& type, const std::vector<uint16_t>& bits) {
    const std::string header = R"({"v":{"dtype":")" + type + R"(","shape":[3],"data_offsets":[0,6]}})";
    return read_safetensors(scratch.write("v.safetensors", safetensors(header, bytes_of(bits))), {"v", {3}},
                            {{0, 1}, {0, 3}});
  };
  EXPECT_EQ(halves("F16", {0x3c00, 0xfbff, 0x0001}), (Values{1, -65504, 0x1p-24F}));
  EXPECT_EQ(halves("BF16", {0x3f80, 0xc020, 0}), (Values{1, -2.5, 0}));
  EXPECT_TRUE(refuses([&] { halves("F16", {0, 0x7c00, 0}); }, {"NaN or infinity"}));
  EXPECT_TRUE(refuses([&] { halves("I16", {0, 0, 0}); }, {"I16"}));
  EXPECT_TRUE(refuses([&] { halves("F32", {0, 0, 0}); }, {"do not fit"}));
  EXPECT_TRUE(refuses([&] { halves("F16", {0, 0}); }, {"ends before"}));
}

TEST(Safetensors, RefusesHeadersThatAreNotOnes) {
  const Scratch scratch;
  const std::string deep = std::string(100000, '[') + std::string(100000, ']');
  for (const std::string& bytes :
       {std::string(), bytes_of<int64_t>({-1, 0}), safetensors("[1]", ""), safetensors(deep, ""),
        safetensors(R"({"w":{"dtype":"F32","shape":[5,7],"data_offsets":[-8,132]}})", std::string(140, '\0'))}) {
    EXPECT_TRUE(refuses([&] { read_safetensors(scratch.write("w.safetensors", bytes), matrix(), matrix().whole()); },
                        {"w.safetensors"}));
  }
}

}  // namespace
}  // namespace cinch::test
