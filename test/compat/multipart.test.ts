import { createHash } from "node:crypto"
import { Effect, Stream } from "effect"
import { expect, it } from "vitest"
import { partsOf } from "../../src/compat/keepBody.js"
import { upToClosing } from "../../src/compat/multipart.js"
import { fingerprintOf } from "../../src/http/fingerprint/fingerprint.js"

const type = "multipart/form-data; boundary=x"
const part = (disposition: string, content: string) =>
  `--x\r\nContent-Disposition: form-data; ${disposition}\r\n\r\n${content}\r\n`
const sha = (text: string) => createHash("sha256").update(text).digest("base64url")

const body = Buffer.from(
  [
    part('name="a"', "é"),
    part('name="b"; filename="f"', "1"),
    part(`name="c"; filename*=utf-8''%C3%A9\r\nContent-Type: Image/PNG; v=1`, "2"),
    "--x--\r\nan epilogue"
  ].join("")
)

it("the parser describes parts as it did when stored fingerprints were taken", async () => {
  const parts = [
    ["a", "text/plain", "text:é"],
    ["b", "application/octet-stream", `file:${sha("1")}`, "f"],
    ["c", "image/png", `file:${sha("2")}`, "é"]
  ]
  const fingerprint = fingerprintOf({ method: "POST", url: "/", headers: { "content-type": type } }, body)
  expect(await Effect.runPromise(fingerprint), "stored fingerprints depend on how multipasta reads a part").toBe(
    `POST / multipart/form-data parts:${sha(JSON.stringify(parts))}`
  )
})

it("an upload whose last part has only headers gets a fingerprint", async () => {
  const headersOnly = '--x\r\nContent-Disposition: form-data; name="b"; filename="f"\r\n\r\n--x--\r\n'
  const upload = Buffer.from(part('name="a"', "1") + headersOnly)
  const fingerprint = fingerprintOf({ method: "POST", url: "/", headers: { "content-type": type } }, upload)
  expect(await Effect.runPromise(fingerprint)).toContain(" split:")
})

it("the platform's parser ends at a closing delimiter, and never sees a body without one", async () => {
  const count = await Effect.runPromise(Stream.runCount(partsOf(body, type)))
  expect(count, "src/compat/multipart.ts assumes that a body cut after its closing delimiter is whole").toBe(3)
  expect(() => upToClosing(Buffer.from(part('name="b"; filename="f"', "1")), "x")).toThrow("no closing boundary")
})
