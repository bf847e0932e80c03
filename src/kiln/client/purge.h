#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kiln/base/origin.h"
#include "kiln/cache/entry.h"
#include "kiln/client/options.h"

namespace kiln::client {

// Hears which of a replica's caches held the key.
using OnPurged = std::function<void(const std::string& replica, const std::vector<Origin>& held)>;

// Drops a key from every replica behind `options.server`. If one fails, it goes on to the others,
// and then throws.
void PurgeOnService(const Key& key, const ClientOptions& options, const OnPurged& on_purged);

// The key under which a node's disk cache keeps what `options.server` served for this one.
Key KeyOnNode(const Key& key, const ClientOptions& options);

}  // namespace kiln::client
