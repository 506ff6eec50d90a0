// Hopper's clusters: workgroups that run at the same time, and can write to each other's shared memory.
#pragma once

#include "hopper/wgmma.h"

namespace far {

FAR_DEVICE u32 cluster_index() { return __clusterIdx().x; }
FAR_DEVICE u32 cluster_size() { return __clusterSizeInBlocks(); }
FAR_DEVICE u32 rank_in_cluster() { return __clusterRelativeBlockRank(); }

// Every thread calls both. The second returns once all of the cluster's workgroups are ready to receive: they are
// running, and have started their barriers.
FAR_DEVICE void announce_to_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
FAR_DEVICE void await_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Writes to the shared memory of one workgroup, and counts the bytes on its barrier. Places are named by their twins in
// this workgroup. The receiver must not end before they have come.
class Sender {
 public:
  FAR_DEVICE Sender(u32 rank, const Barrier &arrived) : rank_(rank), barrier_(remote(arrived.address())) {}

  FAR_DEVICE void send(const void *place, const Vector<float, 4> &v) const {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                     remote(place)),
                 "r"(barrier_), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3])
                 : "memory");
  }

 private:
  FAR_DEVICE u32 remote(const void *place) const { return remote(shared_address(static_cast<const char *>(place))); }
  FAR_DEVICE u32 remote(u32 address) const {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank_));
    return address;
  }

  u32 rank_, barrier_;
};

// Barrier::wait for the first phase, where the bytes come from other workgroups.
FAR_DEVICE void await_senders(const Barrier &arrived) {
  asm volatile(
      "{.reg .pred ended; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 ended, [%0], 0;"
      "@!ended bra again;}" ::"r"(arrived.address())
      : "memory");
}

// The copies that this thread has started since the last call become a batch, even if there are none.
FAR_DEVICE void end_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kNewest>
FAR_DEVICE void await_batches_except() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kNewest) : "memory");
}

}  // namespace far
