#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kiln/base/origin.h"
#include "kiln/cache/entry.h"
#include "kiln/client/options.h"

namespace kiln::client {

// Hears which caches of a place, this node's folder or a replica, held it.
using OnPurged = std::function<void(const std::string& place, const std::vector<Origin>& held)>;

// Drops a kernel's or a trace's key from this node, and from every replica behind `options.server`.
// If one fails, it goes on to the others, and then throws. With `trace_owner` it asks only the
// replicas, to drop that credential's trace, or with no key all of its traces.
void Purge(const std::optional<Key>& key, const std::optional<Digest>& trace_owner,
           const ClientOptions& options, const OnPurged& on_purged);

}  // namespace kiln::client
