import type { TestProject } from "vitest/node"
import { startPostgres, startRedis } from "../../scripts/servers/index.js"
import { startGroup } from "../../scripts/servers/server.js"

declare module "vitest" {
  export interface ProvidedContext {
    redisUrl: string
    postgresUrl: string
  }
}

/** Starts the Redis and the Postgres that the unit tests share. REDIS_URL and DATABASE_URL are never used. */
export default async function setup(project: TestProject) {
  const servers = await startGroup(async (own) => {
    const [redis, postgres] = await Promise.all([own(startRedis()), own(startPostgres())])
    return { redis, postgres }
  })
  project.provide("redisUrl", servers.redis.url)
  project.provide("postgresUrl", servers.postgres.url)
  return servers.stop
}
