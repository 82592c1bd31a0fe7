#include "model/intake.hpp"

#include <array>

#include "core/parallel_for.hpp"
#include "device/host/kernels.hpp"
#include "memory/array_copy.hpp"
#include "memory/cast.hpp"
#include "memory/new_array.hpp"
#include "memory/parallel_copy.hpp"

namespace repliq::detail {

const Revision& Intake::copy_in(std::string_view name, const Array& value, bool on_host) {
  Backend& backend = local_.backend();
  require_value(local_.backend(), name, value);
  const bool from_host = value.device().is_host();
  const bool uploads = from_host && !backend.is_host() && !on_host;
  Queue queue;
  if (uploads) queue = backend.queue(local_.current_device(), Lane::upload);
  if (!from_host) queue = {value.device(), stream_};

  Packer::Line& line = packer_.line_for(queue, on_host ? Pack::host_home : queue.device.index());
  const Revision& revision = packer_.place(line, name, value.dtype(), value.shape(), value.bytes());
  if (uploads) {
    if (!line.uploader) line.uploader = std::make_unique<Uploader>(*local_.pools, queue.device);
    upload_values(*local_.pools, *line.uploader,
                  revision.pack->bytes_in(revision.pack->home, revision).data(), value);
  } else if (from_host) {
    copy_on_host(revision, value);
  } else {
    collect(line, revision, value);
  }
  flush_if_full(line);
  return revision;
}

/// With an event for each stretch, sending can start before all the copies are done.
void Intake::flush_if_full(Packer::Line& line) {
  if (line.closed_bytes < local_.settings.bucket_bytes / 2) return;
  finish();
  packer_.mark_written(line);
}

const Revision& Intake::cast_in(std::string_view name, const Array& value, DType dtype) {
  if (dtype == value.dtype()) return copy_in(name, value, true);
  require_value(local_.backend(), name, value);
  const bool from_host = value.device().is_host();
  Packer::Line& line =
      packer_.line_for(from_host ? Queue{} : Queue{value.device(), stream_}, Pack::host_home);
  const Revision& revision =
      packer_.place(line, name, dtype, value.shape(), byte_size(dtype, value.shape()));
  if (revision.bytes > 0)
    from_host ? cast_on_host(revision, value) : cast_on_gpu(line, revision, value);
  flush_if_full(line);
  return revision;
}

/// Each block is cast into the processor's cache, and goes on from there with its digest taken.
void Intake::cast_on_host(const Revision& revision, const Array& value) const {
  const std::size_t width = element_bytes(value.dtype());
  if (!value.contiguous() || reinterpret_cast<std::uintptr_t>(value.data()) % width != 0) {
    const Array packed = allocate_array(*local_.pools, value.dtype(), value.shape(), {}, {});
    copy_array(*local_.pools, packed, value, {});
    return cast_on_host(revision, packed);
  }
  const std::size_t cast_width = element_bytes(revision.dtype);
  constexpr std::size_t block = 2048;
  constexpr std::size_t piece = 128 * block;
  const auto elements = static_cast<std::size_t>(value.elements());
  std::byte* const target = revision.pack->bytes_in(revision.pack->home, revision).data();
  std::atomic<std::uint64_t> digest = 0;
  parallel_for(
      ceil_div(elements, piece), elements > 2 * piece ? local_.settings.threads : 1,
      [&](std::size_t index) {
        alignas(64) std::array<std::byte, block * sizeof(double)> cast;  // NOLINT(*-member-init)
        std::uint64_t sum = 0;
        for (std::size_t at = index * piece; at < std::min(elements, (index + 1) * piece);
             at += block) {
          const std::size_t count = std::min(block, elements - at);
          convert_on_host({cast.data(), revision.dtype, bytes_of(value) + at * width, value.dtype(),
                           static_cast<std::int64_t>(count)});
          sum += copy_and_digest(target + at * cast_width, {cast.data(), count * cast_width},
                                 at * cast_width);
        }
        digest += sum;
      });
  if (packer_.packing().is_lazy) revision.pack->values.back().digest = digest;
}

/// A quarter of a bucket at a time is cast on the GPU, and is then copied like any other value.
void Intake::cast_on_gpu(Packer::Line& line, const Revision& revision, const Array& value) {
  const std::vector<Array> stretches =
      split_for_cast(value, revision.dtype, local_.settings.bucket_bytes / 4);
  for (std::size_t first = 0; const Array& stretch : stretches) {
    const Array values = cast_values(*local_.pools, stretch, revision.dtype, stream_);
    collect(line, revision, values, first);
    first += values.bytes();
    if (stretches.size() > 1) finish();
  }
}

void Intake::copy_on_host(const Revision& revision, const Array& value) const {
  std::byte* target = revision.pack->bytes_in(revision.pack->home, revision).data();
  if (packer_.packing().is_lazy && value.contiguous() && value.bytes() > 0) {
    std::atomic<std::uint64_t> digest = 0;
    const std::size_t threads = value.bytes() >= 2 * mib ? local_.settings.threads : 1;
    constexpr std::size_t piece = 512 * kib;
    parallel_for(ceil_div(value.bytes(), piece), threads, [&](std::size_t index) {
      const std::size_t at = index * piece;
      digest += copy_and_digest(target + at,
                                {bytes_of(value) + at, std::min(piece, value.bytes() - at)}, at);
    });
    revision.pack->values.back().digest = digest;
  } else if (value.contiguous() && value.bytes() >= 2 * mib) {
    ParallelCopy copy;
    copy.add(target, {bytes_of(value), value.bytes()});
    copy.run(local_.settings.threads);
  } else {
    pack_values(local_.backend(), target, value, {});
  }
}

void Intake::collect(Packer::Line& line, const Revision& revision, const Array& value,
                     std::size_t first) {
  if (line_ != &line) finish();
  if (!batch_) batch_.emplace(*local_.pools, BatchCopy::Direction::pack);
  line_ = &line;
  const Pack& pack = *revision.pack;
  const Bytes target = pack.bytes_in(pack.home, revision).subspan(first, value.bytes());
  batch_->add(value, 0, pack.on_host ? batch_->on_host(target) : target);
  if (!pack.on_host || !packer_.packing().is_lazy || value.bytes() < revision.bytes) return;
  if (const auto source = digest_source(revision, value)) digests_.push_back(*source);
}

void Intake::finish() {
  if (!batch_) return;
  const Queue queue = line_->queue.value();
  // The digests go first, so that the end of the copy is the end of all use of the arrays.
  batch_->prepare();
  record_digests(*local_.pools, digests_, queue);
  batch_->launch(queue);
  batch_.reset();
  digests_.clear();
}

}  // namespace repliq::detail
