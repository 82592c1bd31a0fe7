// One real optimizer step, from one host to another. BENCH_STEPS names a folder with the folders
// `small` and `large`, which make_step.py has filled.

#include <algorithm>

#include <fmt/core.h>
#include <zstd.h>

#include "readers.hpp"
#include "step.hpp"

namespace bench {
namespace {

using repliq::DType;
using repliq::Sync;

/// The usual way: XOR with the base, if there is one, and zstd at level 1. One chunk is compressed
/// while the one before travels, and the one before that is decompressed.
Contender xor_with_zstd(const Step& step, bool has_base) {
  const auto run = [&step, has_base] {
    constexpr std::size_t chunk = 256 << 10;
    std::vector<std::byte> plain(chunk);
    std::vector<std::byte> packed(ZSTD_compressBound(chunk));
    const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> encoder(ZSTD_createCCtx(),
                                                                       ZSTD_freeCCtx);
    const std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> decoder(ZSTD_createDCtx(),
                                                                       ZSTD_freeDCtx);
    for (std::size_t at = 0; at < step.model.bytes; at += chunk) {
      const std::size_t bytes = std::min(chunk, step.model.bytes - at);
      const auto mask = [&](const std::byte* from, std::byte* to) {
        if (!has_base) return static_cast<void>(std::memcpy(to, from, bytes));
        std::transform(from, from + bytes, step.before.data() + at, to, std::bit_xor());
      };
      if (rank() == 0) {
        mask(step.after.data() + at, plain.data());
        const std::size_t size =
            ZSTD_compressCCtx(encoder.get(), packed.data(), packed.size(), plain.data(), bytes, 1);
        // Messages this short leave at once, and the socket's buffer holds them meanwhile.
        constexpr std::size_t eager = 60'000;
        for (std::size_t sent = 0; sent < size; sent += eager) {
          MPI_Send(packed.data() + sent, static_cast<int>(std::min(eager, size - sent)), MPI_BYTE,
                   1, sent + eager >= size ? 1 : 0, MPI_COMM_WORLD);
        }
        continue;
      }
      int size = 0;
      for (MPI_Status status{}; status.MPI_TAG == 0;) {
        MPI_Recv(packed.data() + size, static_cast<int>(packed.size()) - size, MPI_BYTE, 0,
                 MPI_ANY_TAG, MPI_COMM_WORLD, &status);
        int more = 0;
        MPI_Get_count(&status, MPI_BYTE, &more);
        size += more;
      }
      ZSTD_decompressDCtx(decoder.get(), plain.data(), bytes, packed.data(), size);
      mask(plain.data(), step.received.data() + at);
    }
    MPI_Barrier(MPI_COMM_WORLD);
  };
  const auto check = [&step] {
    require(
        rank() == 0 || std::memcmp(step.received.data(), step.after.data(), step.model.bytes) == 0,
        "the root's bytes");
    std::memset(step.received.data(), 0, step.model.bytes);
  };
  return {"XOR and zstd 1", run, check};
}

/// The step, after which the readers are taken back to where it starts.
Contender stepping(Readers& readers, const Step& step, bool has_base) {
  const auto rewind = [&readers, has_base, back = readers.of(step.before)] {
    has_base ? back.run() : readers.forget();
    MPI_Barrier(MPI_COMM_WORLD);
  };
  rewind();
  Contender forward = readers.of(step.after);
  forward.check = [check = forward.check, rewind] {
    check();
    rewind();
  };
  return forward;
}

void across_a_slow_link(const std::string& name, const Step& step, bool has_base) {
  Readers lazy(step.model, Sync::lazy);
  Readers immediate(step.model, Sync::immediate);
  const std::vector<Contender> contenders{
      stepping(lazy, step, has_base), stepping(immediate, step, has_base),
      xor_with_zstd(step, has_base), flat_broadcast(step.after, step.received, step.model.bytes)};
  const std::vector<Timing> times = race(
      step.model.dtype == DType::f32 || !has_base ? 3 : 7, [] {}, contenders);
  const auto report_both = [&](const std::string& measure, const std::vector<double>& figures,
                               const std::string& baseline, const std::string& unit) {
    const std::string note = fmt::format("{}zstd 1 reaches {:.3g}", has_base ? "XOR with " : "",
                                         figures[3] / figures[2]);
    report({name + measure, figures[0], figures[3], baseline, unit, note});
    report({name + measure + ".immediate", figures[1], figures[3], baseline, unit});
  };
  report_both(".bytes",
              {megabytes_sent(contenders[0]), megabytes_sent(contenders[1]),
               megabytes_sent(contenders[2]), step.megabytes()},
              "the model", "MB");
  report_both(".time",
              {times[0].median_ms, times[1].median_ms, times[2].median_ms, times[3].median_ms},
              times[3].name, "ms");
}

void fast_link() {
  const Step step("small", DType::f32);
  for (const Sync mode : {Sync::lazy, Sync::immediate}) {
    Readers by_default(step.model, mode);
    Readers raw(step.model, mode, repliq::Deltas::off);
    Contender baseline = stepping(raw, step, true);
    baseline.name = "deltas=off";
    report(mode == Sync::lazy ? "step.fp32.fastlink" : "step.fp32.fastlink.immediate",
           race(15, [] {}, {stepping(by_default, step, true), baseline}));
  }
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  return run_case(argc, argv,
                  {{"small",
                    [] {
                      across_a_slow_link("step.bf16.small", {"small", DType::bf16}, true);
                    }},
                   {"large",
                    [] {
                      across_a_slow_link("step.bf16.large", {"large", DType::bf16}, true);
                    }},
                   {"fp32",
                    [] {
                      across_a_slow_link("step.fp32", {"small", DType::f32}, true);
                    }},
                   {"whole",
                    [] {
                      across_a_slow_link("whole.bf16", {"small", DType::bf16}, false);
                    }},
                   {"fastlink", fast_link}},
                  MPI_THREAD_MULTIPLE);
}
