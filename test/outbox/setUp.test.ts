// How both Layers that keep tables in Postgres find them, tell their version and check their privileges.
import { Effect, Layer } from "effect"
import { withIdempotency } from "effect-idempotency"
import * as Outbox from "effect-idempotency/outbox"
import * as PostgresStorage from "effect-idempotency/postgres"
import { execFileSync } from "node:child_process"
import { join } from "node:path"
import pg from "pg"
import { describe, expect, inject, it } from "vitest"
import { environment } from "../../scripts/servers/install.js"
import { job } from "../support/handlers.js"
import { patient } from "../support/scenario.js"
import { backlogIs, client, freshTable, makeBroker, send, sendWith, startRelay } from "./harness.js"

const run = async (url: string, text: string) => {
  const session = new pg.Client(url)
  await session.connect()
  return session
    .query({ text, rowMode: "array" })
    .then(({ rows }) => rows)
    .finally(() => session.end())
}

/** A new database with the schemas `north` and `south`, and a new role that owns nothing. */
const database = async () => {
  const name = freshTable()
  await run(inject("postgresUrl"), `CREATE DATABASE ${name}`)
  const url = inject("postgresUrl").replace(/postgres$/, name)
  await run(url, `CREATE SCHEMA north; CREATE SCHEMA south; CREATE ROLE ${name} LOGIN`)
  return { url, role: name, asRole: url.replace("//postgres@", `//${name}@`) }
}

const onPath = (url: string, path: string) => `${url}?options=${encodeURIComponent(`-c search_path=${path}`)}`

type Options = { readonly table?: string; readonly migrate?: boolean }

/** Gives "works", or the error that kept the Layer from starting. */
const attempt = (
  url: string,
  layer: Layer.Layer<never, Error, unknown>,
  use: Effect.Effect<unknown, unknown, unknown>
) =>
  Layer.build(Layer.provideMerge(layer, client(url))).pipe(
    Effect.matchEffect({
      onFailure: (error) => Effect.succeed(error.message),
      onSuccess: (context) => Effect.as(Effect.provide(Effect.scoped(use), context), "works")
    }),
    Effect.scoped,
    (program) => Effect.runPromise(program as Effect.Effect<string>)
  )

const relay = Effect.suspend(() => Effect.zipRight(startRelay(makeBroker().layer), backlogIs(0)))
const outbox = (options: Options = {}) => Outbox.layer({ source: "shop", ...options })

const layers = [
  {
    table: "idempotency_keys",
    migrationSql: PostgresStorage.migrationSql,
    start: (url: string, options?: Options) =>
      attempt(url, PostgresStorage.layer({ ...patient, ...options }), withIdempotency(Effect.void, job))
  },
  {
    table: "idempotency_outbox",
    migrationSql: Outbox.migrationSql,
    start: (url: string, options?: Options) => attempt(url, outbox(options), Effect.zipRight(send("a/1"), relay))
  }
]

const grantAll = (role: string) =>
  `GRANT ALL ON ALL TABLES IN SCHEMA public TO ${role}; GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO ${role}`
const grantsIn = (message: string) => message.slice(message.indexOf("GRANT"))

describe.each(layers)("$table", ({ migrationSql, start, table }) => {
  const homes = async (url: string) =>
    (await run(url, `SELECT schemaname FROM pg_tables WHERE tablename = '${table}' ORDER BY 1`)).flat()

  it("is not guessed at when it lies further down search_path, and either cure works", async () => {
    const { url } = await database()
    expect(await start(url)).toBe("works")
    const [north, south] = [onPath(url, "north,public"), onPath(url, "south,public")]
    const refusal = new RegExp(`schema public, .* starts with north.*"public.${table}".*"north.${table}"`)
    expect(await start(north)).toMatch(refusal)
    expect(await start(north, { migrate: false })).toMatch(refusal)
    await expect(run(north, migrationSql())).rejects.toThrow(refusal)
    expect(await homes(url)).toEqual(["public"])
    expect(await start(south, { table: `public.${table}` })).toBe("works")
    expect(await start(north, { table: `north.${table}` })).toBe("works")
    expect(await start(north)).toBe("works")
    expect(await homes(url)).toEqual(["north", "public"])
  })

  it("is not started afresh when the role gets a schema of its own name", async () => {
    const { url } = await database()
    await run(url, `${migrationSql()}; COMMENT ON TABLE ${table} IS NULL; CREATE SCHEMA postgres`)
    expect(await start(url)).toContain("starts with postgres")
    expect(await homes(url)).toEqual(["public"])
  })

  it("is not passed over for another when the role may not use its schema", async () => {
    const { asRole, role, url } = await database()
    await run(url, `${migrationSql()}; ${migrationSql({ table: `north.${table}` })}; ${grantAll(role)}`)
    const grant = `GRANT USAGE ON SCHEMA north TO ${role}`
    expect(await start(onPath(asRole, "North,public"))).toContain(grant)
    expect(await start(asRole, { table: `north.${table}` })).toContain(grant)
  })

  it("names CREATE when the role may not make it", async () => {
    const { asRole, role, url } = await database()
    for (const [schema, options] of [
      ["public", {}],
      ["north", { table: `north.${table}` }]
    ] as const) {
      const refusal = await start(asRole, options)
      expect(refusal).toContain(`GRANT CREATE, USAGE ON SCHEMA ${schema === "north" ? '"north"' : schema} TO ${role}`)
      await run(url, grantsIn(refusal))
      expect(await start(asRole, options)).toBe("works")
    }
  })

  it("names EXECUTE at start, with a GRANT that cures it", async () => {
    const { asRole, role, url } = await database()
    await run(url, `${migrationSql()}; ${grantAll(role)}; REVOKE ALL ON ALL FUNCTIONS IN SCHEMA public FROM PUBLIC`)
    const refusal = await start(asRole)
    expect(refusal).toContain("GRANT EXECUTE ON FUNCTION")
    await run(url, grantsIn(refusal))
    expect(await start(asRole)).toBe("works")
  })

  it.each(["SELECT", "INSERT", "UPDATE"])("names %s at start", async (privilege) => {
    const { asRole, role, url } = await database()
    await run(url, `${migrationSql()}; ${grantAll(role)}; REVOKE ${privilege} ON ${table} FROM ${role}`)
    expect(grantsIn(await start(asRole))).toBe(`GRANT ${privilege} ON TABLE "public"."${table}" TO ${role};`)
  })

  it("opens for a role that does not own it, after pg_dump --no-comments and a restore", async () => {
    const [from, to] = [await database(), await database()]
    expect(await start(from.url)).toBe("works")
    const [[folder]] = await run(from.url, "SELECT setting FROM pg_config WHERE name = 'BINDIR'")
    // A server that was unpacked, and not installed, has its libraries beside it.
    const env = environment({ path: folder, prefix: /^(.+)\/usr\/lib\//.exec(folder)?.[1] })
    const input = execFileSync(join(folder, "pg_dump"), ["--no-comments", "--format=custom", from.url], { env })
    execFileSync(join(folder, "pg_restore"), ["--schema=public", "--exit-on-error", "--dbname", to.url], { env, input })
    await run(to.url, grantAll(to.role))
    expect(await start(to.asRole)).toBe("works")
    expect(await start(to.asRole, { migrate: false })).toBe("works")
  })

  it("keeps a comment of someone's own", async () => {
    const { url } = await database()
    await run(url, `${migrationSql()}; COMMENT ON TABLE ${table} IS 'ours'`)
    expect([await start(url, { migrate: false }), await start(url)]).toEqual(["works", "works"])
    await run(url, migrationSql())
    expect(await run(url, `SELECT obj_description('${table}'::regclass)`)).toEqual([["ours"]])
  })

  it("is made again after it was dropped", async () => {
    const { url } = await database()
    await run(url, `${migrationSql()}; DROP TABLE ${table}`)
    expect(await start(url)).toBe("works")
  })
})

it("enqueueWith does not guess at a table further down search_path", async () => {
  const { url } = await database()
  await run(url, Outbox.migrationSql())
  const sendTo = (table?: string) =>
    Effect.runPromise(sendWith(onPath(url, "north,public"), { source: "shop", table }, "m"))
  await expect(sendTo()).rejects.toThrow(/schema public, .* starts with north/)
  await sendTo("public.idempotency_outbox")
  expect(await run(url, "SELECT count(*) FROM idempotency_outbox")).toEqual([["1"]])
})

it("a role with no privileges is told all that it needs to enqueue, and only a relay asks for more", async () => {
  const { asRole, url } = await database()
  await run(url, `${Outbox.migrationSql()}; REVOKE ALL ON ALL FUNCTIONS IN SCHEMA public FROM PUBLIC`)
  const toEnqueue = grantsIn(await attempt(asRole, outbox(), Effect.void))
  expect(toEnqueue).toMatch(/^GRANT.*ON SEQUENCE/)
  expect(toEnqueue).not.toMatch(/DELETE|claims/)
  await run(url, toEnqueue)
  await run(url, "SELECT setval('idempotency_outbox_asleep', 1)")
  expect(await attempt(asRole, outbox(), send("a/1"))).toBe("works")
  const toRelay = await attempt(asRole, outbox(), relay).catch((error) => grantsIn(error.message))
  expect(toRelay).toMatch(/^GRANT DELETE ON TABLE .*_claims/)
  await run(url, toRelay)
  expect(await attempt(asRole, outbox(), relay)).toBe("works")
})

it("a keys table that is named with its schema is the one in use, though search_path leads to a namesake", async () => {
  const { url } = await database()
  const keysIn = async (schema: string) =>
    (await run(url, `SELECT count(*)::int FROM ${schema}.idempotency_keys`))[0][0]
  await run(url, PostgresStorage.migrationSql())
  await run(url, PostgresStorage.migrationSql({ table: "north.idempotency_keys" }))
  expect(await layers[0].start(onPath(url, "north,public"), { table: "public.idempotency_keys" })).toBe("works")
  expect([await keysIn("public"), await keysIn("north")]).toEqual([1, 0])
})
