#pragma once

#include <usbrdma/core/error.hpp>
#include <usbrdma/core/log.hpp>
#include <usbrdma/core/result.hpp>
#include <usbrdma/core/scope.hpp>
#include <usbrdma/core/stop.hpp>
#include <usbrdma/core/task.hpp>
#include <usbrdma/core/when.hpp>
#include <usbrdma/io/context.hpp>
#include <usbrdma/io/file.hpp>
#include <usbrdma/io/socket.hpp>
#include <usbrdma/io/timeout.hpp>
#include <usbrdma/memory/half.hpp>
#include <usbrdma/memory/region.hpp>
#include <usbrdma/memory/remote.hpp>
