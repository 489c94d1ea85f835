// From bags' spans to the bag of each key.
#include "cuda/launch.h"

namespace jaxemb::cuda {
namespace {

JAXEMB_KERNEL void SourceThreadPerKey(SourcesCall call) {
  const int i = GlobalThread();
  if (i >= call.count) return;
  const int32_t bag = call.FirstAfter(i);
  call.sources[i] = bag < call.bags && call.spans[bag].begin <= i ? bag : -1;
}

}  // namespace

template <>
int64_t Operation<SourcesCall>::WorkspaceBytes(int64_t, int64_t) {
  return 0;
}

template <>
void Operation<SourcesCall>::Run(const SourcesCall& call, Workspace, Stream stream) {
  Launch(SourceThreadPerKey, ThreadEach(call.count), stream, call);
}

}  // namespace jaxemb::cuda
