// An Express route behind either peer's middleware, or behind none.
import type { RequestHandler } from "express"
import express from "express"
import type { IdempotencyResource } from "express-idempotency"
import { getSharedIdempotencyService, idempotency } from "express-idempotency"
import { IdempotencyManager, RedisIdempotencyStore } from "steadykey"
import { createIdempotencyMiddleware } from "steadykey/middleware"
import type { Open } from "../../harness/contestant.js"
import { Workload } from "../../harness/workload.js"
import type { RedisClient } from "../clients.js"
import { connectRedis } from "../clients.js"
import { listen, path, underLoad } from "./serve.js"

const ttlSeconds = 86_400

const steadykey = (redis: RedisClient): Array<RequestHandler> => [
  createIdempotencyMiddleware(new IdempotencyManager(new RedisIdempotencyStore(redis)), {
    ttlSeconds,
    namespace: (request) => String(request.headers["x-user"])
  }) as RequestHandler
]

// It ships no Redis adapter, so this is the least that its interface allows: one command for each method.
const expressIdempotency = (redis: RedisClient): Array<RequestHandler> => {
  const save = async (resource: IdempotencyResource): Promise<void> =>
    void (await redis.set(resource.idempotencyKey, JSON.stringify(resource), { EX: ttlSeconds }))
  const middleware = idempotency({
    dataAdapter: {
      findByIdempotencyKey: async (key) => JSON.parse((await redis.get(key)) ?? "null"),
      create: save,
      update: save,
      delete: async (key) => void (await redis.del(key))
    }
  })
  const service = getSharedIdempotencyService()
  return [middleware, (request, _, next) => void (service.isHit(request) || next())]
}

const open: Open = async (setting) => {
  const workload = new Workload(setting)
  const redis = await connectRedis(setting)
  const guards = { steadykey, "express-idempotency": expressIdempotency, unguarded: () => [] }
  const app = express().disable("etag").disable("x-powered-by")
  const pay: RequestHandler = (request, response) => void response.status(201).json(workload.charge(request.body.order))
  app.post(path, express.json(), ...guards[setting.variant as keyof typeof guards](redis), pay)
  return underLoad(setting, workload, await listen(app), () => redis.close())
}

export default open
