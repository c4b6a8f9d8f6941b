#include "io/checkpoint.h"

#include <numeric>

#include "core/error.h"
#include "io/run_directory.h"
#include "io/safetensors.h"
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
  io::Manifest manifest{.position = {.step = step}, .ranks = 4, .plan = "{}", .tensors = {matrix()}};
  const std::vector<Box> boxes{{{0, 2}, {0, 7}}, {{2, 5}, {0, 3}}, {{2, 5}, {3, 7}}, {}};
  for (int rank = 0; rank < 4; ++rank) {
    io::ShardWriter shard(draft, rank);
    if (!boxes[rank].empty()) shard.write("weights", matrix(), boxes[rank], indices_in(boxes[rank]));
    for (const io::Piece& piece : shard.finish()) manifest.pieces.push_back(piece);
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
  const fs::path first = save(run, 10);
  io::ShardWriter(run.begin_checkpoint(20), 0).finish();
  EXPECT_EQ(io::find_checkpoint(scratch / "run"), first);
  EXPECT_EQ(run.start("", ""), std::vector<std::string>{"partial-step-00000020"});
  const fs::path second = save(run, 20);
  const fs::path third = save(run, 100000000);
  EXPECT_EQ(run.prune(2), std::vector<std::string>{"step-00000010"});
  EXPECT_EQ(io::list_checkpoints(scratch / "run"), (std::vector{second, third}));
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
