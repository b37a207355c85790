#pragma once

// The umbrella header: tasks, I/O, regions, channels, groups and raw verbs.

#include <usbrdma/channel/channel.hpp>
#include <usbrdma/channel/connect.hpp>
#include <usbrdma/channel/listener.hpp>
#include <usbrdma/core/error.hpp>
#include <usbrdma/core/log.hpp>
#include <usbrdma/core/mpmc_queue.hpp>
#include <usbrdma/core/result.hpp>
#include <usbrdma/core/scope.hpp>
#include <usbrdma/core/shield.hpp>
#include <usbrdma/core/stop.hpp>
#include <usbrdma/core/task.hpp>
#include <usbrdma/core/when.hpp>
#include <usbrdma/group/heap.hpp>
#include <usbrdma/group/join.hpp>
#include <usbrdma/io/addresses.hpp>
#include <usbrdma/io/context.hpp>
#include <usbrdma/io/file.hpp>
#include <usbrdma/io/oneshot.hpp>
#include <usbrdma/io/socket.hpp>
#include <usbrdma/io/task_handle.hpp>
#include <usbrdma/io/task_queue.hpp>
#include <usbrdma/io/thread_pool.hpp>
#include <usbrdma/io/timeout.hpp>
#include <usbrdma/memory/any_span.hpp>
#include <usbrdma/memory/half.hpp>
#include <usbrdma/memory/region.hpp>
#include <usbrdma/memory/remote.hpp>
#include <usbrdma/verbs/device.hpp>
#include <usbrdma/verbs/queue_pair.hpp>
#include <usbrdma/version.hpp>
