import type { Adapter } from "../shared/consumer.js"
import { bestEffort, patience, within } from "../shared/promises.js"
import type { Dial, Link } from "./connection.js"
import { Copier, type DeadLetters } from "./copies.js"
import { Outlet } from "./Outlet.js"
import { Subscription } from "./Subscription.js"

const longestReconnectDelay = 5000

/** Keeps one Subscription open. Handlers outlive a lost one: their messages come again, and are skipped. */
export const openListener =
  (dial: Dial, queue: string, deadLetters: DeadLetters | undefined): Adapter["open"] =>
  async (runner) => {
    const outlet = new Outlet(dial)
    const copier = new Copier(outlet, queue, deadLetters)
    const onError = (error: unknown): void => runner.warn("RabbitMQ reported an error", error)

    const subscribeOn = async ({ model }: Link): Promise<Subscription> => {
      const channel = (await model.createChannel()).on("error", onError)
      const subscription = new Subscription(channel, queue, runner, copier)
      await subscription.start()
      return subscription
    }

    const subscribe = async (): Promise<{ readonly link: Link; readonly subscription: Subscription }> => {
      const link = await dial(onError)
      try {
        return { link, subscription: await within(patience, subscribeOn(link)) }
      } catch (error) {
        await link.close()
        throw error
      }
    }

    let current = await subscribe()
    const closing = new Promise<void>((resolve) => {
      runner.closing.addEventListener("abort", () => (current.subscription.stop(), resolve()))
    })

    const resubscribe = async (): Promise<void> => {
      for (let delay = 250; ; delay = Math.min(2 * delay, longestReconnectDelay)) {
        await runner.pause(delay)
        if (runner.closing.aborted) return
        try {
          return void (current = await subscribe())
        } catch (error) {
          runner.warn("Cannot consume from RabbitMQ yet", error)
        }
      }
    }

    const stayConnected = async (): Promise<void> => {
      while (!runner.closing.aborted) {
        await Promise.race([current.subscription.ended, closing])
        if (runner.closing.aborted) return
        void current.link.close()
        await resubscribe()
      }
    }

    const connected = stayConnected()
    return {
      close: async () => {
        const disconnect = connected.then(() => current.subscription.close()).finally(() => current.link.close())
        await bestEffort(disconnect)
        current.link.destroy()
        await outlet.close()
      }
    }
  }
