#pragma once

// Moving model weights: `sync` over a group; `serve`, `pull` and `open` for a store.
// Unlike the rest of the library, these need xxHash: link with -lxxhash.

#include <usbrdma/models/list.hpp>
#include <usbrdma/models/pull.hpp>
#include <usbrdma/models/serve.hpp>
#include <usbrdma/models/served_model.hpp>
#include <usbrdma/models/sync.hpp>
