export { type PostgresOptions, startPostgres } from "./postgres.js"
export { type Proxy, startProxy } from "./proxy.js"
export { type RedisOptions, startRedis } from "./redis.js"
export type { Server } from "./server.js"
