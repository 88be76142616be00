#include "engine/scheduler.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "hashing.hpp"

namespace opsmith::engine {
namespace {

constexpr int64_t kSlots = 4;  // of a page

std::vector<SequencePtr> samples_of(RequestId id, const std::vector<int32_t>& prompt, int64_t added, int32_t n = 1,
                                    std::optional<PrefixId> root = -1) {
  Sequence sequence{.request = std::make_shared<Request>(Request{.tokens = prompt}),
                    .id = id,
                    .prompt_length = std::ssize(prompt),
                    .max_length = std::ssize(prompt) + added,
                    .root = root};
  std::vector<SequencePtr> samples;
  for (; sequence.sample < n; ++sequence.sample) samples.push_back(std::make_shared<Sequence>(sequence));
  return samples;
}

// Runs steps on a cache whose slots hold a hash of all the tokens up to theirs, and checks each slot that is read.
struct Simulation {
  Simulation(int64_t pages, const Scheduler::Options& given, int64_t tokens, bool ahead = false)
      : options(given),
        budget(tokens),
        runs_ahead(ahead),
        memory(pages),
        pool(
            kSlots, pages, [this](int64_t count) { return count <= memory; },
            [](PrefixId, std::span<const int32_t> page) { return static_cast<uint64_t>(page[0]); }),
        scheduler(pool, given),
        slots(pages * kSlots) {}

  static int32_t token_at(const Sequence& sequence, int64_t position) {
    if (position < sequence.prompt_length) return sequence.request->tokens[position];
    return static_cast<int32_t>(mix(sequence.sample, position) % 2);
  }

  void compute(const Chunk& chunk) {
    const Sequence& sequence = *chunk.sequence;
    auto hash = static_cast<uint64_t>(sequence.root.value_or(sequence.id));
    for (int64_t position = 0; position < chunk.start + chunk.count; ++position) {
      hash = mix(hash, token_at(sequence, position));
      if (options.window > 0 && position <= chunk.start - options.window) continue;
      uint64_t& slot = slots.at(sequence.pages.at(position / kSlots) * kSlots + position % kSlots);
      ASSERT_GE(position / kSlots, sequence.released_pages);
      if (position >= chunk.start) {
        const int32_t token = sequence.token(position);
        ASSERT_EQ(token < 0 ? picks.at(-1 - token) : token, token_at(sequence, position));
        slot = hash;
      }
      ASSERT_EQ(slot, hash) << "request " << sequence.id << ", position " << position;
    }
  }

  void collect() {
    size_t row = 0;
    for (const Chunk& chunk : std::exchange(in_flight, {}).chunks) {
      if (!chunk.samples) continue;
      Sequence& sequence = *chunk.sequence;
      const int32_t token = picks[row++];
      if (sequence.stage == Sequence::Stage::kEnded) continue;
      scheduler.accept(sequence, token);
      if (sequence.known() == sequence.max_length) scheduler.end(sequence);
    }
    picks.clear();
  }

  Step turn() {
    Step step = scheduler.schedule(budget);
    EXPECT_TRUE(step.out_of_pages.empty());
    EXPECT_TRUE(step.tokens <= budget && scheduler.running() <= options.max_sequences);
    std::vector<int32_t> sampled;
    for (int64_t index = 0; index < std::ssize(step.chunks); ++index) {
      const Chunk& chunk = step.chunks[index];
      EXPECT_EQ(chunk.count == 1, index < step.decodes);
      compute(chunk);
      if (chunk.samples) sampled.push_back(token_at(*chunk.sequence, chunk.start + chunk.count));
    }
    scheduler.launched(step);
    collect();
    in_flight = step;
    picks = std::move(sampled);
    if (!runs_ahead) collect();
    return step;
  }

  // The tokens computed.
  int64_t finish() {
    int64_t tokens = 0;
    for (int turns = 0; turns < 20000 && scheduler.running() + scheduler.waiting() > 0; ++turns) {
      tokens += turn().tokens;
    }
    EXPECT_EQ(scheduler.running() + scheduler.waiting(), 0);
    EXPECT_EQ(pool.in_use(), 0);
    return tokens;
  }

  Scheduler::Options options;
  int64_t budget;
  bool runs_ahead;
  int64_t memory;  // in pages
  PagePool pool;
  Scheduler scheduler;
  std::vector<uint64_t> slots;
  Step in_flight;
  std::vector<int32_t> picks;
};

std::vector<int64_t> counts_of(const Step& step) {
  std::vector<int64_t> counts(step.chunks.size());
  std::ranges::transform(step.chunks, counts.begin(), &Chunk::count);
  return counts;
}

TEST(Scheduler, SplitsALongPromptAroundTheDecodes) {
  Simulation run(100, {.max_sequences = 8}, 8);
  run.scheduler.add(samples_of(0, {1, 2, 3}, 9));
  run.scheduler.add(samples_of(1, std::vector(14, 5), 9));
  run.scheduler.add(samples_of(2, {7}, 9));
  EXPECT_EQ(counts_of(run.turn()), (std::vector<int64_t>{3, 5}));
  EXPECT_EQ(counts_of(run.turn()), (std::vector<int64_t>{1, 7}));
  EXPECT_EQ(counts_of(run.turn()), (std::vector<int64_t>{1, 1, 2}));
}

TEST(Scheduler, ComputesACommonPrefixOnce) {
  Simulation run(100, {.max_sequences = 3}, 64);
  run.scheduler.add(samples_of(0, std::vector(18, 5), 1, 7));
  EXPECT_EQ(run.finish(), 18 + 6 * 2);
  run.scheduler.add(samples_of(1, std::vector(16, 5), 1));
  EXPECT_EQ(run.finish(), kSlots);  // the last token's page
  run.scheduler.add(samples_of(2, std::vector(16, 5), 1, 1, -3));
  EXPECT_EQ(run.finish(), 16);
}

TEST(Scheduler, AWindowBoundsThePages) {
  Simulation run(1000, {.max_sequences = 1, .window = 6}, 1, true);
  run.scheduler.add(samples_of(0, std::vector(50, 5), 200));
  EXPECT_EQ(run.finish(), 249);
  EXPECT_EQ(run.pool.size(), 3);
}

TEST(Scheduler, ALongRequestEndsThoughShortOnesKeepComing) {
  Simulation run(10, {.max_sequences = 8}, 8, true);
  const std::vector<SequencePtr> patient = samples_of(5, std::vector(30, 99), 11);
  for (int32_t id = 0; id < 80; ++id) {
    run.scheduler.add(id == 5 ? patient : samples_of(id, {id, id, id}, 9));
    run.turn();
  }
  EXPECT_EQ(patient[0]->generated.size(), 11U);
}

TEST(Scheduler, RandomLoadsReadWhatTheyWroteLeakNoPageAndAllEnd) {
  int64_t preemptions = 0;
  int64_t hits = 0;
  for (uint32_t seed = 0; seed < 150 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](int64_t count) { return static_cast<int32_t>(random() % count); };
    const int64_t window = below(2) * (1 + below(12));
    const int64_t least = pages_needed(20 + 16 - 1, kSlots, window);
    const Scheduler::Options options{.max_sequences = 1 + below(8), .window = window};
    const int64_t budget = 1 + below(24);
    Simulation run(least + below(12), options, budget, seed % 2 == 1);
    if (below(3) == 0) run.memory = least;

    std::vector<SequencePtr> all;
    std::set<const Sequence*> aborted;
    for (RequestId id = 0; id < 12; ++id) {
      std::vector<int32_t> prompt(1 + below(20));
      for (int32_t& token : prompt) token = below(8) == 0 ? 1 : 0;
      const int64_t added = 1 + below(16);
      const int32_t n = 1 + below(5) / 2;
      const auto root = below(4) > 0 ? std::optional<PrefixId>(-1 - below(5) / 4) : std::nullopt;
      for (const SequencePtr& sample : samples_of(id, prompt, added, n, root)) all.push_back(sample);
      run.scheduler.add(std::span(all).last(n));

      for (int turns = below(6); turns > 0; --turns) {
        if (below(8) == 0) run.scheduler.schedule(budget);  // and never launched
        run.turn();
        if (below(8) == 0) {
          Sequence& victim = *all[below(std::ssize(all))];
          run.scheduler.end(victim);
          aborted.insert(&victim);
        }
        std::set<PageId> held;
        for (const SequencePtr& one : all) held.insert(one->pages.begin() + one->released_pages, one->pages.end());
        ASSERT_EQ(run.pool.in_use(), std::ssize(held));
      }
    }
    run.finish();
    for (const SequencePtr& one : all) EXPECT_TRUE(one->known() == one->max_length || aborted.contains(one.get()));
    preemptions += run.scheduler.preemptions();
    hits += run.scheduler.prefix_hit_tokens();
  }
  EXPECT_GT(preemptions, 100);
  EXPECT_GT(hits, 1000);
}

}  // namespace
}  // namespace opsmith::engine
