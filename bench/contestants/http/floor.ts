// node:http and the two bare Redis commands.
import type { Open } from "../../harness/contestant.js"
import { Workload } from "../../harness/workload.js"
import { redis } from "../guard/floor.js"
import { listen, underLoad } from "./serve.js"

const open: Open = async (setting) => {
  const workload = new Workload(setting)
  const { claim, confirm, close } = await redis(setting)
  const port = await listen((request, response) => {
    let body = ""
    request.setEncoding("utf8").on("data", (chunk: string) => (body += chunk))
    request.on("end", async () => {
      const key = String(request.headers["idempotency-key"])
      let record = await claim(key)
      if (!record) await confirm(key, (record = JSON.stringify(workload.charge(JSON.parse(body).order))))
      response.writeHead(201, { "content-type": "application/json", "content-length": record.length }).end(record)
    })
  })
  return underLoad(setting, workload, port, close)
}

export default open
