#pragma once

// The compiled part of the library. Define USBRDMA_SEPARATE_COMPILATION for every file of a
// program, and include this in exactly one.

#ifndef USBRDMA_SEPARATE_COMPILATION
#error "usbrdma/src.hpp needs USBRDMA_SEPARATE_COMPILATION, defined for every file of the program"
#endif

#include <usbrdma/channel/status.hpp>
#include <usbrdma/usbrdma.hpp>

#include <usbrdma/channel/impl/channel.ipp>
#include <usbrdma/channel/impl/connect.ipp>
#include <usbrdma/channel/impl/grant.ipp>
#include <usbrdma/channel/impl/listener.ipp>
#include <usbrdma/channel/impl/operations.ipp>
#include <usbrdma/channel/impl/status.ipp>
#include <usbrdma/group/impl/group.ipp>
#include <usbrdma/group/impl/heap.ipp>
#include <usbrdma/group/impl/join.ipp>
#include <usbrdma/group/impl/options.ipp>
#include <usbrdma/io/impl/addresses.ipp>
#include <usbrdma/io/impl/context.ipp>
#include <usbrdma/io/impl/file.ipp>
#include <usbrdma/io/impl/socket.ipp>
#include <usbrdma/verbs/impl/device.ipp>
#include <usbrdma/verbs/impl/queue_pair.ipp>
