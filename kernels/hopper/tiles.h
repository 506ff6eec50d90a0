/* The tiles of Hopper's own loops. */
#pragma once

#include "tiles/shapes.h"

/* hopper/forward.hip and hopper/backward.hip: each consumer, a group of four waves, owns FAR_CONSUMER_ROWS rows. */
enum { FAR_WARPGROUP_THREADS = 128, FAR_CONSUMER_ROWS = 64, FAR_MOST_CONSUMERS = 3, FAR_PANEL_CHANNELS = 64 };

typedef struct far_hopper_tile {
  int consumers;
  int keys;               /* Per step of the loop. */
  int stages;             /* Buffers of K, and of V. */
  int stationary_buffers; /* More than 1 fetches later tiles' stationary rows early. */
  int step_ns;            /* By which the planner chooses a forward tile; 0 where there is no choice. */
} far_hopper_tile;

typedef struct far_hopper_tile_set {
  int head_size;
  far_hopper_tile by_consumers[FAR_MOST_CONSUMERS];
} far_hopper_tile_set;

typedef struct far_hopper_backward_tile_set {
  int head_size;
  far_hopper_tile queries, keys;
} far_hopper_backward_tile_set;

/* hopper/cluster.hip: each wave has all rows, and takes FAR_BLOCK keys in a step. */
enum { FAR_LARGEST_CLUSTER = 8 }; /* Workgroups. */

typedef struct far_cluster_tile {
  int head_size;
  int waves;  /* Per workgroup. */
  int stages; /* Buffers of K and V, per wave. */
} far_cluster_tile;

/* The stationary and the streamed rows in whole panels, then one float or three for each streamed one, the barriers
 * and the pieces. */
#define FAR_PANELS_BYTES(rows, channels) \
  ((rows) * 2 * FAR_PANEL_CHANNELS * (((channels) + FAR_PANEL_CHANNELS - 1) / FAR_PANEL_CHANNELS))
#define FAR_HOPPER_LDS_BYTES(head_size, tile, stationary_operands)                                             \
  (FAR_PANELS_BYTES((stationary_operands) * (tile).stationary_buffers * (tile).consumers * FAR_CONSUMER_ROWS + \
                        2 * (tile).stages * (tile).keys,                                                       \
                    head_size) +                                                                               \
   4 * (2 * (stationary_operands) - 1) * (tile).stages * (tile).keys + 768)

/* The buffers and Q; then 32 bytes for each four channels that arrive, and a barrier. */
#define FAR_CLUSTER_LDS_BYTES(tile)                                                        \
  (FAR_NVIDIA_ROWS((2 * (tile).waves * (tile).stages + 1) * FAR_BLOCK, (tile).head_size) + \
   32 * (FAR_BLOCK * (tile).head_size / 4 + FAR_LARGEST_CLUSTER) + 16)

/* Measured, but for the backward tiles at head sizes 32 and 96, which follow their neighbours. */
FAR_TABLE far_hopper_tile_set far_hopper_own_tiles[] = {
    {.head_size = 32,
     .by_consumers = {{.consumers = 1, .keys = 128, .stages = 4, .stationary_buffers = 3, .step_ns = 850},
                      {.consumers = 2, .keys = 128, .stages = 4, .stationary_buffers = 3, .step_ns = 1100},
                      {.consumers = 3, .keys = 128, .stages = 4, .stationary_buffers = 3, .step_ns = 1480}}},
    {.head_size = 48,
     .by_consumers = {{.consumers = 1, .keys = 128, .stages = 4, .stationary_buffers = 3, .step_ns = 880},
                      {.consumers = 2, .keys = 128, .stages = 4, .stationary_buffers = 3, .step_ns = 1130},
                      {.consumers = 3, .keys = 128, .stages = 4, .stationary_buffers = 3, .step_ns = 1520}}},
    {.head_size = 64,
     .by_consumers = {{.consumers = 1, .keys = 128, .stages = 4, .stationary_buffers = 3, .step_ns = 930},
                      {.consumers = 2, .keys = 128, .stages = 4, .stationary_buffers = 3, .step_ns = 1170},
                      {.consumers = 3, .keys = 128, .stages = 4, .stationary_buffers = 3, .step_ns = 1530}}},
    {.head_size = 80,
     .by_consumers = {{.consumers = 1, .keys = 128, .stages = 3, .stationary_buffers = 2, .step_ns = 1080},
                      {.consumers = 2, .keys = 128, .stages = 2, .stationary_buffers = 2, .step_ns = 1400},
                      {.consumers = 3, .keys = 96, .stages = 2, .stationary_buffers = 2, .step_ns = 1420}}},
    {.head_size = 96,
     .by_consumers = {{.consumers = 1, .keys = 128, .stages = 3, .stationary_buffers = 2, .step_ns = 1120},
                      {.consumers = 2, .keys = 128, .stages = 2, .stationary_buffers = 2, .step_ns = 1450},
                      {.consumers = 3, .keys = 96, .stages = 2, .stationary_buffers = 2, .step_ns = 1550}}},
    {.head_size = 128,
     .by_consumers = {{.consumers = 1, .keys = 128, .stages = 2, .stationary_buffers = 2, .step_ns = 1180},
                      {.consumers = 2, .keys = 128, .stages = 2, .stationary_buffers = 2, .step_ns = 1570}}},
    {.head_size = 160,
     .by_consumers = {{.consumers = 1, .keys = 96, .stages = 2, .stationary_buffers = 2, .step_ns = 1050},
                      {.consumers = 2, .keys = 80, .stages = 2, .stationary_buffers = 2, .step_ns = 1200}}},
    {.head_size = 192,
     .by_consumers = {{.consumers = 1, .keys = 96, .stages = 2, .stationary_buffers = 2, .step_ns = 1150},
                      {.consumers = 2, .keys = 80, .stages = 2, .stationary_buffers = 2, .step_ns = 1400}}},
    {.head_size = 256,
     .by_consumers = {{.consumers = 1, .keys = 80, .stages = 2, .stationary_buffers = 2, .step_ns = 1150},
                      {.consumers = 2, .keys = 80, .stages = 2, .stationary_buffers = 1, .step_ns = 1760}}},
};

FAR_TABLE far_hopper_backward_tile_set far_hopper_own_backward_tiles[] = {
    {.head_size = 32,
     .queries = {.consumers = 2, .keys = 128, .stages = 4, .stationary_buffers = 2, .step_ns = 0},
     .keys = {.consumers = 2, .keys = 128, .stages = 3, .stationary_buffers = 2, .step_ns = 0}},
    {.head_size = 48,
     .queries = {.consumers = 2, .keys = 128, .stages = 4, .stationary_buffers = 2, .step_ns = 0},
     .keys = {.consumers = 2, .keys = 128, .stages = 3, .stationary_buffers = 2, .step_ns = 0}},
    {.head_size = 64,
     .queries = {.consumers = 2, .keys = 128, .stages = 4, .stationary_buffers = 2, .step_ns = 0},
     .keys = {.consumers = 2, .keys = 96, .stages = 4, .stationary_buffers = 2, .step_ns = 0}},
    {.head_size = 80,
     .queries = {.consumers = 2, .keys = 64, .stages = 3, .stationary_buffers = 2, .step_ns = 0},
     .keys = {.consumers = 2, .keys = 64, .stages = 3, .stationary_buffers = 2, .step_ns = 0}},
    {.head_size = 96,
     .queries = {.consumers = 2, .keys = 64, .stages = 3, .stationary_buffers = 2, .step_ns = 0},
     .keys = {.consumers = 2, .keys = 64, .stages = 3, .stationary_buffers = 2, .step_ns = 0}},
    {.head_size = 128,
     .queries = {.consumers = 2, .keys = 64, .stages = 3, .stationary_buffers = 2, .step_ns = 0},
     .keys = {.consumers = 2, .keys = 64, .stages = 3, .stationary_buffers = 2, .step_ns = 0}},
};

FAR_TABLE far_cluster_tile far_hopper_cluster_tiles[] = {
    {.head_size = 64, .waves = 8, .stages = 2},
    {.head_size = 128, .waves = 4, .stages = 2},
    {.head_size = 256, .waves = 4, .stages = 2},
};
