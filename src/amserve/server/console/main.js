// Routing, and the prompt for an API key.

import { getApiKey, setApiKey } from "./api.js";
import { showChannelList } from "./channel_list.js";
import { showChannelPage } from "./channel_page.js";
import * as dom from "./dom.js";

const main = document.querySelector("main");
const signOutButton = document.querySelector("#sign-out");

function showPage() {
  const channel = new URLSearchParams(location.hash.slice(1)).get("channel");
  document.title = channel ? `${channel} · amserve` : "amserve";
  signOutButton.hidden = !getApiKey();
  if (channel) showChannelPage(main, channel);
  else showChannelList(main);
}

function useApiKey(key) {
  setApiKey(key);
  showPage();
}

function showKeyPrompt() {
  if (main.querySelector("[type=password]")) return;
  const input = dom.createElement("input", { type: "password", required: "", pattern: "[ -~]+" });
  const field = dom.createField("API key", input, "wide");
  main.replaceChildren(
    dom.createSection(
      "This server needs an API key",
      dom.createForm("Sign in", () => useApiKey(input.value.trim()), field),
      getApiKey()
        ? dom.createErrorState(new Error("The API key is not valid."))
        : dom.createNote("The key stays in this tab, until it is closed."),
    ),
  );
  input.focus();
}

signOutButton.addEventListener("click", () => useApiKey(null));
addEventListener("unauthenticated", showKeyPrompt);
addEventListener("hashchange", showPage);
showPage();
