#pragma once

// Declares the libibverbs types that public headers name, so that they need not include it.

struct ibv_context;
struct ibv_cq;
struct ibv_mr;
struct ibv_pd;
struct ibv_qp;
