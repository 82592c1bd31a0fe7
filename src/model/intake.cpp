#include "model/intake.hpp"

#include "core/parallel_for.hpp"
#include "device/host/kernels.hpp"
#include "memory/array_copy.hpp"
#include "memory/parallel_copy.hpp"

namespace repliq::detail {

const Revision& Intake::copy_in(std::string_view name, const Array& value, bool on_host) {
  Backend& backend = local_.backend();
  if (!value) reject("no value was given for array {}", quote(name));
  try {
    require_local(backend, value);
  } catch (const Error& error) {
    fail(error.code(), "cannot set array {}: {}", quote(name), error.what());
  }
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
  // With an event for each stretch, sending can start before all the copies are done.
  if (line.closed_bytes >= local_.settings.bucket_bytes / 2) {
    finish();
    packer_.mark_written(line);
  }
  return revision;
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

void Intake::collect(Packer::Line& line, const Revision& revision, const Array& value) {
  if (line_ != &line) finish();
  if (!batch_) batch_.emplace(*local_.pools, BatchCopy::Direction::pack);
  line_ = &line;
  const Pack& pack = *revision.pack;
  const Bytes target = pack.bytes_in(pack.home, revision);
  batch_->add(value, 0, pack.on_host ? batch_->on_host(target) : target);
  if (!pack.on_host || !packer_.packing().is_lazy) return;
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
