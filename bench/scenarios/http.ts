import type { Entry, Scenario } from "../harness/scenario.js"
import { redis } from "../harness/stores.js"

const ours: Entry = { name: "effect-idempotency", role: "ours", module: "http/ours" }
const unguarded: Entry = { ...ours, name: "our route, unguarded", role: "reference", work: { variant: "unguarded" } }
const express = (variant: string): Entry => ({ name: variant, role: "peer", module: "http/express", work: { variant } })

export const http: Scenario = {
  id: "target/http/redis",
  title: "HTTP on Redis, 64 connections",
  store: redis,
  work: { concurrency: 64 },
  entries: [
    ours,
    unguarded,
    express("steadykey"),
    express("express-idempotency"),
    { ...express("unguarded"), name: "Express, unguarded", role: "reference" },
    { name: "node:http, no library", role: "floor", module: "http/floor" }
  ],
  comparisons: [
    { of: ours.name, targets: { first: 2, duplicate: 2 } },
    { of: ours.name, against: unguarded.name, targets: { first: 0.75, duplicate: 0.75 } }
  ]
}
